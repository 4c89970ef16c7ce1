//! The usual operations for [`Channel::all_reduce`](crate::Channel::all_reduce).
//!
//! Integers overflow as Rust's own operators do. Pass `u64::wrapping_add` or the like to choose.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul};

/// `a + b`
pub fn sum<T: Add<Output = T>>(a: T, b: T) -> T {
    a + b
}

/// `a * b`
pub fn product<T: Mul<Output = T>>(a: T, b: T) -> T {
    a * b
}

/// The lesser value, or NaN if either is.
pub fn min<T: PartialOrd>(a: T, b: T) -> T {
    if b < a || is_nan(&b) { b } else { a }
}

/// The greater value, or NaN if either is.
pub fn max<T: PartialOrd>(a: T, b: T) -> T {
    if b > a || is_nan(&b) { b } else { a }
}

/// `a & b`
pub fn and<T: BitAnd<Output = T>>(a: T, b: T) -> T {
    a & b
}

/// `a | b`
pub fn or<T: BitOr<Output = T>>(a: T, b: T) -> T {
    a | b
}

/// `a ^ b`
pub fn xor<T: BitXor<Output = T>>(a: T, b: T) -> T {
    a ^ b
}

fn is_nan<T: PartialOrd>(value: &T) -> bool {
    value.partial_cmp(value).is_none()
}
