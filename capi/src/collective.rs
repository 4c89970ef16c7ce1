//! Calls that every member of a channel makes, in the same order.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use crate::arguments::{self, array, handle_slot, into_handle, required, slice};
use crate::channel::ofi_mtl_channel;
use crate::error::guard;

/// Returns once every member has called it. Members make this and the calls below in the same order.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_barrier(channel: Option<&ofi_mtl_channel>) -> c_int {
    guard(|| Ok(either!(&required(channel, "channel")?.inner, inner => inner.barrier())?))
}

/// Copies `root`'s bytes into every other member's buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_broadcast(
    channel: Option<&ofi_mtl_channel>,
    root: i32,
    buffer: *mut c_void,
    length: usize,
) -> c_int {
    guard(|| {
        let (root, buffer) = (arguments::rank(root)?, array(buffer.cast::<u8>(), length, "buffer")?);
        // SAFETY: the caller's promise. The bytes are only ever copied.
        let bytes = unsafe { std::slice::from_raw_parts_mut(buffer, length) };
        Ok(either!(&required(channel, "channel")?.inner, inner => inner.broadcast(root, bytes))?)
    })
}

/// Joins every member's `length` bytes, in rank order, into `all`, which has room for them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_all_gather(
    channel: Option<&ofi_mtl_channel>,
    mine: *const c_void,
    length: usize,
    all: *mut c_void,
) -> c_int {
    guard(|| {
        let all = array(all.cast::<u8>(), length, "all")?;
        // SAFETY: the caller's promise.
        let mine = unsafe { slice(mine.cast::<u8>(), length, "mine")? };
        let joined = either!(&required(channel, "channel")?.inner, inner => inner.all_gather(mine)?);
        // SAFETY: the caller's promise.
        unsafe { all.copy_from(joined.as_ptr(), joined.len()) };
        Ok(())
    })
}

/// Makes a channel with the same ranks and a message space of its own.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_channel_duplicate(
    channel: Option<&ofi_mtl_channel>,
    duplicate: Option<&mut MaybeUninit<*mut ofi_mtl_channel>>,
) -> c_int {
    guard(|| {
        let duplicate = handle_slot(duplicate, "duplicate")?;
        let inner = map_either!(&required(channel, "channel")?.inner, inner => inner.duplicate()?);
        *duplicate = into_handle(ofi_mtl_channel { inner });
        Ok(())
    })
}

/// Makes a channel of the members that pass the same `color`, ranked by `key` and then by their old rank.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_channel_split(
    channel: Option<&ofi_mtl_channel>,
    color: u32,
    key: u32,
    part: Option<&mut MaybeUninit<*mut ofi_mtl_channel>>,
) -> c_int {
    guard(|| {
        let (part, color, key) = (handle_slot(part, "part")?, color as usize, key as usize);
        let inner = map_either!(&required(channel, "channel")?.inner, inner => inner.split(color, key)?);
        *part = into_handle(ofi_mtl_channel { inner });
        Ok(())
    })
}

/// Ends a duplicated or split channel, and gives its context back. Unreceived messages are discarded.
/// Whatever the result, the handle is released.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_channel_free(channel: Option<Box<ofi_mtl_channel>>) -> c_int {
    guard(|| Ok(either!(required(channel, "channel")?.inner, inner => inner.free())?))
}
