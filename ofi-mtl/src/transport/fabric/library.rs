//! Loads libfabric with the cures in place, and words its failures.

use std::env;
use std::ffi::OsString;
use std::sync::{Mutex, PoisonError};

use ofi_sys::Library;

use super::quirks;
use crate::{Error, ErrorKind, Result};

/// Held while the environment is being changed. Tells whether that has been done.
static PREPARED: Mutex<bool> = Mutex::new(false);

/// A variable as the user set it, even while another thread is in `load`.
pub(crate) fn read_variable(name: &str) -> Option<OsString> {
    let _prepared = PREPARED.lock().unwrap_or_else(PoisonError::into_inner);
    env::var_os(name)
}

pub(super) fn load(ranks: u32) -> Result<&'static Library> {
    let mut prepared = PREPARED.lock().unwrap_or_else(PoisonError::into_inner);
    let loaded = if std::mem::replace(&mut *prepared, true) { Library::load() } else { load_cured(ranks) };
    loaded.map_err(|cause| {
        let remedy = "install libfabric 1.17 or later (Debian and Ubuntu: libfabric1, Fedora: libfabric), \
                      or add its folder to LD_LIBRARY_PATH";
        Error::new(ErrorKind::Transport, format!("cannot load libfabric: {cause}; {remedy}"))
    })
}

fn load_cured(ranks: u32) -> Result<&'static Library, ofi_sys::LoadError> {
    // rxm sizes its queues for this many peers, 1,024 by default, which small adapters refuse.
    let universe = ranks.clamp(64, 1024).to_string();
    cure(&[("FI_UNIVERSE_SIZE", &universe)]);
    quirks::TABLE.iter().for_each(|row| cure(row.cures));
    // libfabric would take this as typed and hide other providers for good. We filter instead.
    let providers = env::var_os("FI_PROVIDER");
    write_variable("FI_PROVIDER", None);
    let loaded = Library::load_with(|version| {
        let cures = quirks::TABLE.iter().flat_map(|row| row.cures_before);
        cures.filter(|(fixed, _)| version < *fixed).for_each(|&(_, variable)| cure(&[variable]));
    });
    write_variable("FI_PROVIDER", providers);
    loaded
}

fn cure(variables: &[(&str, &str)]) {
    for (name, value) in variables {
        if env::var_os(name).is_none_or(|set| set.is_empty()) {
            write_variable(name, Some(value.into()));
        }
    }
}

fn write_variable(name: &str, value: Option<OsString>) {
    // SAFETY: libfabric takes these settings in no other way. Rust's own readers are locked out, and
    // the manual asks that no thread be in C's `getenv` while a process opens its first endpoint.
    unsafe {
        match value {
            Some(value) => env::set_var(name, value),
            None => env::remove_var(name),
        }
    }
}

/// `what` failed on the rail `name` with libfabric's `code`.
#[cold]
pub(super) fn failure(library: &Library, name: &str, what: &str, code: i32) -> Error {
    let cause = library.describe(code);
    let remedy =
        "FI_LOG_LEVEL=warn shows libfabric's reasons, and FI_PROVIDER or OFI_MTL_RAILS chooses another path";
    Error::new(ErrorKind::Transport, format!("{what} failed on {name}: {cause}; {remedy}"))
}
