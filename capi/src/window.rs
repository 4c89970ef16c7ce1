//! Making windows, and their epochs.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use ofi_mtl::window::{Assertions, Lock, RawWindow};
use ofi_mtl::{Local, Shared};

use crate::Either;
use crate::arguments::{self, array, handle_slot, into_handle, required, slice, timeout};
use crate::channel::ofi_mtl_channel;
use crate::error::{Failure, OFI_MTL_OK, OFI_MTL_PENDING, Result, guard, guard_value};

/// Memory on each rank of a channel that all of them can reach. Offsets count bytes. A call outside its
/// epoch fails with OFI_MTL_ERR_EPOCH, and changes nothing. The handle is ended by ofi_mtl_window_free()
/// or ofi_mtl_window_release().
#[derive(Debug)]
pub struct ofi_mtl_window {
    pub(crate) inner: Either<RawWindow<Local>, RawWindow<Shared>>,
}

/// An assertion for a fence: no operation comes before it, so it sends no message. All members pass it, or
/// none.
pub const OFI_MTL_NO_PRECEDE: u32 = 1;
/// An assertion for a fence: no operation follows it, so it opens no epoch.
pub const OFI_MTL_NO_SUCCEED: u32 = 2;
/// An assertion for a lock: no epoch conflicts. For a post and its starts, which all pass it or none: the
/// origins learn of the post in some other way.
pub const OFI_MTL_NO_CHECK: u32 = 4;

/// Other shared epochs may run on the target at the same time.
pub const OFI_MTL_LOCK_SHARED: c_int = 1;
/// No other epoch runs on the target at the same time.
pub const OFI_MTL_LOCK_EXCLUSIVE: c_int = 2;

/// Runs `$body` on the window of a handle that may be null.
macro_rules! on_window {
    ($window:ident => $body:expr) => {
        either!(&$crate::arguments::required($window, "window")?.inner, $window => $body)
    };
}
pub(crate) use on_window;

fn check_assertions(assertions: u32, allowed: u32, names: &str) -> Result {
    if assertions & !allowed == 0 {
        Ok(())
    } else {
        Err(Failure::invalid(format_args!("this call has no assertions {assertions:#x}; pass 0, {names}")))
    }
}

fn no_check(assertions: u32) -> Result<bool> {
    check_assertions(assertions, OFI_MTL_NO_CHECK, "or OFI_MTL_NO_CHECK").map(|()| assertions != 0)
}

fn lock_kind(kind: c_int, assertions: u32) -> Result<Lock> {
    let lock = match kind {
        OFI_MTL_LOCK_SHARED => Lock::Shared,
        OFI_MTL_LOCK_EXCLUSIVE => Lock::Exclusive,
        _ => {
            return Err(Failure::invalid(format_args!(
                "{kind} is no kind of lock; pass OFI_MTL_LOCK_SHARED or OFI_MTL_LOCK_EXCLUSIVE"
            )));
        }
    };
    Ok(if no_check(assertions)? { Lock::NoCheck } else { lock })
}

/// # Safety
/// As for [`slice`].
unsafe fn group(ranks: *const i32, count: usize, name: &'static str) -> Result<Vec<usize>> {
    // SAFETY: the caller's promise.
    unsafe { slice(ranks, count, name) }?.iter().map(|&rank| arguments::rank(rank)).collect()
}

/// Allocates a window in which this rank has `size` bytes, all zero. Every member calls it, each with its
/// own size, which may be 0. If one fails, all do. The window keeps the channel handle's time-out.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_allocate(
    channel: Option<&ofi_mtl_channel>,
    size: usize,
    window: Option<&mut MaybeUninit<*mut ofi_mtl_window>>,
) -> c_int {
    guard(|| {
        let window = handle_slot(window, "window")?;
        let inner =
            map_either!(&required(channel, "channel")?.inner, inner => RawWindow::allocate(inner, size)?);
        *window = into_handle(ofi_mtl_window { inner });
        Ok(())
    })
}

/// Waits until every member has called it, and frees the memory. Whatever the result, the handle is
/// released.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_free(window: Option<Box<ofi_mtl_window>>) -> c_int {
    guard(|| Ok(either!(required(window, "window")?.inner, inner => inner.free())?))
}

/// Frees this rank's part without waiting, which fails the epochs that need it. `window` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_release(window: Option<Box<ofi_mtl_window>>) {
    guard(|| {
        drop(window);
        Ok(())
    });
}

/// Limits each wait on the window from now on. No other thread may be using the window.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_set_timeout(window: Option<&mut ofi_mtl_window>, timeout_ms: i64) -> c_int {
    guard(|| {
        either!(&mut required(window, "window")?.inner, inner => inner.set_timeout(timeout(timeout_ms)));
        Ok(())
    })
}

/// Gives the size in bytes of the part that `rank` owns.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_bytes(
    window: Option<&ofi_mtl_window>,
    rank: i32,
    size: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    guard(|| {
        required(size, "size")?.write(on_window!(window => window.bytes(arguments::rank(rank)?)?));
        Ok(())
    })
}

/// Copies out of this rank's own part, at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_window_read(
    window: Option<&ofi_mtl_window>,
    offset: usize,
    buffer: *mut c_void,
    length: usize,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's promise. The bytes are only ever written.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(array(buffer.cast::<u8>(), length, "buffer")?, length) };
        Ok(on_window!(window => window.read(offset, bytes))?)
    })
}

/// Copies into this rank's own part, at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_window_write(
    window: Option<&ofi_mtl_window>,
    offset: usize,
    data: *const c_void,
    length: usize,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's promise.
        let bytes = unsafe { slice(data.cast::<u8>(), length, "data")? };
        Ok(on_window!(window => window.write(offset, bytes))?)
    })
}

/// Ends the operations since the last fence, and opens an epoch on every rank. Every member calls it.
/// After any error but a misplaced call, this rank has left the window.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_fence(window: Option<&ofi_mtl_window>, assertions: u32) -> c_int {
    guard(|| {
        let allowed = OFI_MTL_NO_PRECEDE | OFI_MTL_NO_SUCCEED;
        check_assertions(assertions, allowed, "OFI_MTL_NO_PRECEDE, OFI_MTL_NO_SUCCEED or both")?;
        let mut asserted = Assertions::default();
        asserted.no_precede = assertions & OFI_MTL_NO_PRECEDE != 0;
        asserted.no_succeed = assertions & OFI_MTL_NO_SUCCEED != 0;
        Ok(on_window!(window => window.fence(asserted))?)
    })
}

/// Lets `origins` reach this rank's part, each in one epoch from ofi_mtl_window_start(). It does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_window_post(
    window: Option<&ofi_mtl_window>,
    origins: *const i32,
    count: usize,
    assertions: u32,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's promise.
        let origins = unsafe { group(origins, count, "origins")? };
        Ok(on_window!(window => window.post(&origins, no_check(assertions)?))?)
    })
}

/// Waits until the post's origins have completed, and their operations are done here. After a time-out it
/// may be called again.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_wait(window: Option<&ofi_mtl_window>) -> c_int {
    guard(|| Ok(on_window!(window => window.wait())?))
}

/// As ofi_mtl_window_wait(), but gives OFI_MTL_PENDING instead of waiting.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_test(window: Option<&ofi_mtl_window>) -> c_int {
    guard_value(|| Ok(if on_window!(window => window.test())? { OFI_MTL_OK } else { OFI_MTL_PENDING }))
}

/// Opens an epoch on `targets`, once they have posted. After a time-out nothing has changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_mtl_window_start(
    window: Option<&ofi_mtl_window>,
    targets: *const i32,
    count: usize,
    assertions: u32,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's promise.
        let targets = unsafe { group(targets, count, "targets")? };
        Ok(on_window!(window => window.start(&targets, no_check(assertions)?))?)
    })
}

/// Ends the epoch from ofi_mtl_window_start().
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_complete(window: Option<&ofi_mtl_window>) -> c_int {
    guard(|| Ok(on_window!(window => window.complete())?))
}

/// Opens an epoch on `target` under its lock. Over the fabric the operations travel with the request, and
/// the lock is known to be held only after a flush.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_lock(
    window: Option<&ofi_mtl_window>,
    kind: c_int,
    target: i32,
    assertions: u32,
) -> c_int {
    guard(|| {
        let (lock, target) = (lock_kind(kind, assertions)?, arguments::rank(target)?);
        Ok(on_window!(window => window.lock(Some(target), lock))?)
    })
}

/// Ends the epoch on `target`, once its operations are done there. It ends after an error too.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_unlock(window: Option<&ofi_mtl_window>, target: i32) -> c_int {
    guard(|| Ok(on_window!(window => window.unlock(Some(arguments::rank(target)?)))?))
}

/// Opens an epoch on every rank, once it has each one's lock. It takes them in rank order.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_lock_all(
    window: Option<&ofi_mtl_window>,
    kind: c_int,
    assertions: u32,
) -> c_int {
    guard(|| Ok(on_window!(window => window.lock(None, lock_kind(kind, assertions)?))?))
}

/// Ends the epoch from ofi_mtl_window_lock_all(), as ofi_mtl_window_unlock() does.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_unlock_all(window: Option<&ofi_mtl_window>) -> c_int {
    guard(|| Ok(on_window!(window => window.unlock(None))?))
}

/// Waits until the epoch's operations so far on `target` are done there.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_flush(window: Option<&ofi_mtl_window>, target: i32) -> c_int {
    guard(|| Ok(on_window!(window => window.flush(Some(arguments::rank(target)?)))?))
}

/// As ofi_mtl_window_flush(), for every target of the epoch.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_flush_all(window: Option<&ofi_mtl_window>) -> c_int {
    guard(|| Ok(on_window!(window => window.flush(None))?))
}

/// Waits until the buffers of the epoch's operations so far on `target` are free.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_flush_local(window: Option<&ofi_mtl_window>, target: i32) -> c_int {
    guard(|| Ok(on_window!(window => window.flush_local(Some(arguments::rank(target)?)))?))
}

/// As ofi_mtl_window_flush_local(), for every target of the epoch.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_window_flush_local_all(window: Option<&ofi_mtl_window>) -> c_int {
    guard(|| Ok(on_window!(window => window.flush_local(None))?))
}
