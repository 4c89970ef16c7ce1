//! The Rust types that accumulates work on.

use bytemuck::Pod;

use super::Element;

/// An integer of 8 to 64 bits, `f32` or `f64`. This trait is sealed.
pub trait Number: Pod + Sealed {}

#[allow(unreachable_pub, reason = "a supertrait of a public trait, which users must not name")]
pub trait Sealed {
    const ELEMENT: Element;
}

macro_rules! numbers {
    ($($number:ty => $element:ident),*) => {$(
        impl Number for $number {}
        impl Sealed for $number {
            const ELEMENT: Element = Element::$element;
        }
    )*};
}

numbers!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
numbers!(f32 => F32, f64 => F64);
