//! The operations on a window.

use std::ffi::{c_int, c_void};

use ofi_mtl::window::{Element, Operation};

use crate::arguments::{array, rank, slice};
use crate::error::{Failure, Result, guard};
use crate::window::{ofi_mtl_window, on_window};

/// `int8_t` elements.
pub const OFI_MTL_INT8: c_int = 1;
/// `int16_t` elements.
pub const OFI_MTL_INT16: c_int = 2;
/// `int32_t` elements.
pub const OFI_MTL_INT32: c_int = 3;
/// `int64_t` elements.
pub const OFI_MTL_INT64: c_int = 4;
/// `uint8_t` elements.
pub const OFI_MTL_UINT8: c_int = 5;
/// `uint16_t` elements.
pub const OFI_MTL_UINT16: c_int = 6;
/// `uint32_t` elements.
pub const OFI_MTL_UINT32: c_int = 7;
/// `uint64_t` elements.
pub const OFI_MTL_UINT64: c_int = 8;
/// `float` elements.
pub const OFI_MTL_FLOAT: c_int = 9;
/// `double` elements.
pub const OFI_MTL_DOUBLE: c_int = 10;

// These differ from the types, so that passing one for the other is an error.
/// Adds. Integers wrap.
pub const OFI_MTL_SUM: c_int = 101;
/// Multiplies. Integers wrap.
pub const OFI_MTL_PRODUCT: c_int = 102;
/// Keeps the lesser, or NaN.
pub const OFI_MTL_MIN: c_int = 103;
/// Keeps the greater, or NaN.
pub const OFI_MTL_MAX: c_int = 104;
/// Bitwise and, for integers.
pub const OFI_MTL_AND: c_int = 105;
/// Bitwise or, for integers.
pub const OFI_MTL_OR: c_int = 106;
/// Bitwise exclusive or, for integers.
pub const OFI_MTL_XOR: c_int = 107;
/// Stores the operand.
pub const OFI_MTL_REPLACE: c_int = 108;
/// Leaves the target as it is. The operands may be NULL.
pub const OFI_MTL_NO_OP: c_int = 109;

fn element(code: c_int) -> Result<Element> {
    Ok(match code {
        OFI_MTL_INT8 => Element::I8,
        OFI_MTL_INT16 => Element::I16,
        OFI_MTL_INT32 => Element::I32,
        OFI_MTL_INT64 => Element::I64,
        OFI_MTL_UINT8 => Element::U8,
        OFI_MTL_UINT16 => Element::U16,
        OFI_MTL_UINT32 => Element::U32,
        OFI_MTL_UINT64 => Element::U64,
        OFI_MTL_FLOAT => Element::F32,
        OFI_MTL_DOUBLE => Element::F64,
        _ => {
            return Err(Failure::invalid(format_args!(
                "{code} is no element type; pass one such as OFI_MTL_INT32"
            )));
        }
    })
}

fn operation(code: c_int) -> Result<Operation> {
    Ok(match code {
        OFI_MTL_SUM => Operation::Sum,
        OFI_MTL_PRODUCT => Operation::Product,
        OFI_MTL_MIN => Operation::Min,
        OFI_MTL_MAX => Operation::Max,
        OFI_MTL_AND => Operation::And,
        OFI_MTL_OR => Operation::Or,
        OFI_MTL_XOR => Operation::Xor,
        OFI_MTL_REPLACE => Operation::Replace,
        OFI_MTL_NO_OP => Operation::NoOp,
        _ => {
            return Err(Failure::invalid(format_args!(
                "{code} is no operation; pass one such as OFI_MTL_SUM"
            )));
        }
    })
}

/// Starts copying `data` to the target. This and the operations below need an open epoch on the target.
/// Their buffers must not overlap a result, and are held until a flush or the end of the epoch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_put(
    window: Option<&ofi_mtl_window>,
    target: i32,
    offset: usize,
    data: *const c_void,
    length: usize,
) -> c_int {
    guard(|| {
        let (target, data) = (rank(target)?, array(data.cast::<u8>(), length, "data")?);
        // SAFETY: the caller's promise.
        Ok(on_window!(window => unsafe { window.put(target, offset, data, length) })?)
    })
}

/// Starts filling `buffer` from the target.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_get(
    window: Option<&ofi_mtl_window>,
    target: i32,
    offset: usize,
    buffer: *mut c_void,
    length: usize,
) -> c_int {
    guard(|| {
        let (target, buffer) = (rank(target)?, array(buffer.cast::<u8>(), length, "buffer")?);
        // SAFETY: the caller's promise.
        Ok(on_window!(window => unsafe { window.get(target, offset, buffer, length) })?)
    })
}

/// # Safety
/// The buffers are null or have `count` elements, and are lent as the header says.
unsafe fn accumulate(
    window: Option<&ofi_mtl_window>,
    (target, offset): (i32, usize),
    (operands, old, count): (*const c_void, Option<*mut c_void>, usize),
    (element_type, op): (c_int, c_int),
) -> c_int {
    guard(|| {
        let (target, how) = (rank(target)?, (element(element_type)?, operation(op)?));
        let length = count.saturating_mul(how.0.size());
        let operands =
            array(operands.cast::<u8>(), if op == OFI_MTL_NO_OP { 0 } else { length }, "operands")?;
        let old = old.map_or(Ok(std::ptr::null_mut()), |old| array(old.cast::<u8>(), length, "old"))?;
        // SAFETY: the caller's promise.
        Ok(on_window!(window => unsafe { window.accumulate(target, offset, how, operands, old, length) })?)
    })
}

/// Starts combining `count` elements of the target with `operands`, each atomically, and in the order of
/// this rank's calls. `offset` counts bytes, and is a multiple of the element's size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_accumulate(
    window: Option<&ofi_mtl_window>,
    target: i32,
    offset: usize,
    operands: *const c_void,
    count: usize,
    element_type: c_int,
    op: c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { accumulate(window, (target, offset), (operands, None, count), (element_type, op)) }
}

/// As ofi_mtl_accumulate(), and fills `old` with what the elements were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_get_accumulate(
    window: Option<&ofi_mtl_window>,
    target: i32,
    offset: usize,
    operands: *const c_void,
    old: *mut c_void,
    count: usize,
    element_type: c_int,
    op: c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { accumulate(window, (target, offset), (operands, Some(old), count), (element_type, op)) }
}

/// As ofi_mtl_get_accumulate(), for one element.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_fetch_and_op(
    window: Option<&ofi_mtl_window>,
    target: i32,
    offset: usize,
    operand: *const c_void,
    old: *mut c_void,
    element_type: c_int,
    op: c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { accumulate(window, (target, offset), (operand, Some(old), 1), (element_type, op)) }
}

/// Starts replacing one element by `desired` if it has the bits of `expected`. `old` gets what it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_compare_and_swap(
    window: Option<&ofi_mtl_window>,
    target: i32,
    offset: usize,
    expected: *const c_void,
    desired: *const c_void,
    old: *mut c_void,
    element_type: c_int,
) -> c_int {
    guard(|| {
        let (target, element) = (rank(target)?, element(element_type)?);
        let (size, mut bits) = (element.size(), [0; 8]);
        // SAFETY: the caller's promise.
        bits[..size].copy_from_slice(unsafe { slice(expected.cast::<u8>(), size, "expected")? });
        let (desired, old) =
            (array(desired.cast::<u8>(), size, "desired")?, array(old.cast::<u8>(), size, "old")?);
        let bits = u64::from_le_bytes(bits);
        // SAFETY: the caller's promise.
        unsafe {
            on_window!(window => window.compare_and_swap(target, offset, element, bits, desired, old))
        }?;
        Ok(())
    })
}
