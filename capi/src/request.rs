//! Learning that a non-blocking operation has ended, by asking or by callback.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, Release};

use ofi_mtl::raw::{self, Handle};
use ofi_mtl::{Endpoint, Mode};

use crate::Either;
use crate::arguments::{required, timeout};
use crate::endpoint::ofi_mtl_endpoint;
use crate::error::{Failure, OFI_MTL_ERR_TIMED_OUT, OFI_MTL_OK, OFI_MTL_PENDING, Result, guard, guard_value};
use crate::transfer::{ofi_mtl_status, report};

/// Callbacks that start operations which end at once must not keep one call from returning.
const CALLBACKS_PER_CALL: usize = 1024;

/// Names a non-blocking operation on one endpoint. Its end is reported once, by whichever comes first
/// of ofi_mtl_test(), ofi_mtl_wait() and its callback. After that it is stale, and safe to pass.
pub type ofi_mtl_request = u64;

/// The request of a send that was complete at once. Testing it or waiting for it succeeds.
pub const OFI_MTL_REQUEST_DONE: ofi_mtl_request = 0;

/// Is told how an operation ended. It runs only within ofi_mtl_progress(), ofi_mtl_progress_wait() and
/// ofi_mtl_close(), with no lock held, and may call anything but ofi_mtl_close(). If `code` is an
/// error, ofi_mtl_last_error() describes it.
pub type ofi_mtl_callback =
    Option<unsafe extern "C" fn(argument: *mut c_void, code: c_int, status: *const ofi_mtl_status)>;

/// The callback of an operation. The caller keeps it in place until the operation's end is reported,
/// and the callback may free it. Operations may share one. On a thread-safe endpoint it may run before
/// the starting call has written `*request`, so keep that out of what the callback reads or frees.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ofi_mtl_completion {
    /// What to call.
    pub callback: ofi_mtl_callback,
    /// Its first argument.
    pub argument: *mut c_void,
}

/// # Safety
/// `completion` is null or valid.
#[inline(always)]
pub(crate) unsafe fn cookie(completion: *const ofi_mtl_completion) -> Result<Option<u64>> {
    // SAFETY: the caller's promise.
    let Some(ofi_mtl_completion { callback, .. }) = (unsafe { completion.as_ref() }) else { return Ok(None) };
    required(*callback, "completion->callback")?;
    Ok(Some(completion.expose_provenance() as u64))
}

impl ofi_mtl_endpoint {
    /// Gives how many ran.
    #[inline(always)]
    pub(crate) fn run_callbacks(&self, most: usize) -> usize {
        either!(&self.inner, inner => self.run_callbacks_of(inner, most))
    }

    #[inline(always)]
    fn run_callbacks_of<M: Mode>(&self, inner: &Endpoint<M>, most: usize) -> usize {
        for count in 0..most {
            let Some(finished) = raw::next_finished(inner) else { return count };
            let mut status = MaybeUninit::uninit();
            let code =
                report(finished.result, Some(&mut status)).map_or_else(|failure| failure.0, |()| OFI_MTL_OK);
            let completion =
                std::ptr::with_exposed_provenance::<ofi_mtl_completion>(finished.cookie as usize);
            // SAFETY: every cookie comes from `cookie`, and its owner keeps it valid until this report.
            if let ofi_mtl_completion { callback: Some(callback), argument } = unsafe { *completion } {
                self.count_deliverer(1);
                // SAFETY: the caller vouches for the callback, and `report` has written the status.
                unsafe { callback(argument, code, status.as_ptr()) };
                self.count_deliverer(-1);
            }
        }
        most
    }

    #[inline(always)]
    fn count_deliverer(&self, change: isize) {
        let count = &self.deliverers;
        match self.inner {
            Either::Local(_) => count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed),
            Either::Shared(_) => _ = count.fetch_add(change as usize, Release),
        }
    }
}

/// Moves operations along without blocking, and runs the callbacks that are due. Returns how many ran,
/// plus one if anything else happened, or an error code.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_progress(endpoint: Option<&ofi_mtl_endpoint>) -> c_int {
    guard_value(|| {
        let endpoint = required(endpoint, "endpoint")?;
        let happened = either!(&endpoint.inner, inner => inner.progress());
        Ok(c_int::from(happened) + endpoint.run_callbacks(CALLBACKS_PER_CALL) as c_int)
    })
}

/// Blocks until a callback is due, and runs those that are. Returns how many ran, or an error code.
/// That is 0 if the time-out passed, or if another thread ran them.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_progress_wait(endpoint: Option<&ofi_mtl_endpoint>, timeout_ms: i64) -> c_int {
    guard_value(|| {
        let endpoint = required(endpoint, "endpoint")?;
        either!(&endpoint.inner, inner => raw::wait_finished(inner, timeout(timeout_ms)));
        Ok(endpoint.run_callbacks(CALLBACKS_PER_CALL) as c_int)
    })
}

/// The code of a request's end, or `None` if `look` finds it pending.
#[inline(always)]
fn outcome(
    request: ofi_mtl_request,
    status: Option<&mut MaybeUninit<ofi_mtl_status>>,
    look: impl FnOnce(Handle) -> Option<ofi_mtl::Result<ofi_mtl::Status>>,
) -> Option<Result> {
    if request != OFI_MTL_REQUEST_DONE {
        return Some(report(look(Handle::from_bits(request))?, status));
    }
    if let Some(status) = status {
        status.write(ofi_mtl_status::NONE);
    }
    Some(Ok(()))
}

/// Makes progress, and returns the operation's result, or OFI_MTL_PENDING if it has not ended.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_test(
    endpoint: Option<&ofi_mtl_endpoint>,
    request: ofi_mtl_request,
    status: Option<&mut MaybeUninit<ofi_mtl_status>>,
) -> c_int {
    guard_value(|| {
        let endpoint = required(endpoint, "endpoint")?;
        outcome(request, status, |handle| either!(&endpoint.inner, inner => raw::test(inner, handle)))
            .map_or(Ok(OFI_MTL_PENDING), |result| result.map(|()| OFI_MTL_OK))
    })
}

/// Waits for the operation, and returns its result. After OFI_MTL_ERR_TIMED_OUT it carries on, and
/// still has its buffer.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_wait(
    endpoint: Option<&ofi_mtl_endpoint>,
    request: ofi_mtl_request,
    timeout_ms: i64,
    status: Option<&mut MaybeUninit<ofi_mtl_status>>,
) -> c_int {
    guard(|| {
        let (endpoint, timeout) = (required(endpoint, "endpoint")?, timeout(timeout_ms));
        outcome(
            request,
            status,
            |handle| either!(&endpoint.inner, inner => raw::wait(inner, handle, timeout)),
        )
        .unwrap_or_else(|| {
            let text = format!(
                "the operation did not end within {timeout_ms} ms, and still has its buffer; \
                     wait again, or cancel it and then wait"
            );
            Err(Failure::new(OFI_MTL_ERR_TIMED_OUT, &text, None))
        })
    })
}

/// Withdraws a receive that has not matched, and does nothing to any other request. The operation's
/// end is still to be reported: OFI_MTL_ERR_CANCELLED if it was withdrawn, or else as usual.
#[unsafe(no_mangle)]
pub extern "C" fn ofi_mtl_cancel(endpoint: Option<&ofi_mtl_endpoint>, request: ofi_mtl_request) -> c_int {
    guard(|| {
        either!(&required(endpoint, "endpoint")?.inner, inner => raw::cancel(inner, Handle::from_bits(request)));
        Ok(())
    })
}
