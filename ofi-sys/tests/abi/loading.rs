//! The only test here that loads libfabric, since that happens once per process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

use ofi_sys::{API_VERSION, FI_ETRUNC, Library};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_interrupt(_: libc::c_int) {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

fn handlers() -> Vec<libc::sighandler_t> {
    // SAFETY: an action is plain data, and the call only reads one.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    };
    (1..32).map(handler).collect()
}

#[test]
fn loading_gives_a_working_library_and_leaves_signal_handlers_alone() {
    // SAFETY: the handler only stores to an atomic. The alarm is this test's time limit.
    unsafe {
        libc::signal(libc::SIGINT, note_interrupt as *const () as libc::sighandler_t);
        libc::alarm(120);
    }
    let before = handlers();
    let library = Library::load().expect("these tests need libfabric");
    assert_eq!(handlers(), before);
    // SAFETY: the handler above takes it.
    unsafe { libc::raise(libc::SIGINT) };
    assert!(INTERRUPTED.load(Ordering::Relaxed), "SIGINT is still held back");

    assert!(library.version() >= (1, 17));
    assert!(library.path().exists());
    assert_eq!(library.describe(-(FI_ETRUNC as i32)), "Truncation error");
    let mut found = ptr::null_mut();
    // SAFETY: the list is read only after success, and freed once.
    unsafe {
        assert_eq!(
            (library.fi_getinfo)(API_VERSION, ptr::null(), ptr::null(), 0, ptr::null(), &mut found),
            0
        );
        assert_eq!((*(*found).fabric_attr).api_version, API_VERSION);
        (library.fi_freeinfo)(found);
    }
}
