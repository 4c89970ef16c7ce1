//! Undoes what libraries do to signal handlers as they load. Debian's libfabric pulls in
//! libinfinipath, which takes six signals and calls `exit` from them.

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::{mem, ptr};

use crate::library::{file_of, path_from};

/// Holds this thread's signals back, and when dropped restores each handler that a newly loaded
/// library replaced. One that another thread installed meanwhile stays.
pub(crate) struct SignalGuard {
    actions: Vec<(c_int, libc::sigaction)>,
    files: Vec<PathBuf>,
    mask: libc::sigset_t,
}

impl SignalGuard {
    pub(crate) fn new() -> Self {
        let actions = (1..=libc::SIGRTMAX()).filter_map(|signal| Some((signal, action(signal)?))).collect();
        // SAFETY: signal sets are plain data, and both are ours.
        let mask = unsafe {
            let (mut held, mut mask) = mem::zeroed();
            libc::sigfillset(&mut held);
            // A library may probe the processor by provoking a fault.
            for fault in [libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE] {
                libc::sigdelset(&mut held, fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &held, &mut mask);
            mask
        };
        Self { actions, files: loaded_files(), mask }
    }
}

impl Drop for SignalGuard {
    fn drop(&mut self) {
        let mut new_files = loaded_files();
        new_files.retain(|file| !self.files.contains(file));
        for (signal, before) in &self.actions {
            let owner = action(*signal).and_then(|now| file_of(now.sa_sigaction as *const c_void));
            if owner.is_some_and(|file| new_files.contains(&file)) {
                // SAFETY: this is the action that the program had.
                unsafe { libc::sigaction(*signal, before, ptr::null_mut()) };
            }
        }
        // SAFETY: this is the mask that the thread had.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.mask, ptr::null_mut()) };
    }
}

fn action(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: an action is plain data, and this call only reads one.
    unsafe {
        let mut action = mem::zeroed();
        (libc::sigaction(signal, ptr::null(), &mut action) == 0).then_some(action)
    }
}

fn loaded_files() -> Vec<PathBuf> {
    unsafe extern "C" fn note(file: *mut libc::dl_phdr_info, _: usize, files: *mut c_void) -> c_int {
        // SAFETY: the linker passes a file with a terminated name, and the vector given below.
        unsafe { (*files.cast::<Vec<PathBuf>>()).push(path_from((*file).dlpi_name)) };
        0
    }
    let mut files = Vec::<PathBuf>::new();
    // SAFETY: the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut files).cast()) };
    files
}
