#![doc = include_str!("../README.md")]

use std::ffi::OsString;
use std::path::Path;

/// The values of `FAKE_FI_PROFILE`, each with the provider name that it poses under.
pub const PROFILES: [(&str, &str); 7] = [
    ("psm2", "psm2"),
    ("psm3", "psm3"),
    ("opx", "opx"),
    ("efa", "efa"),
    ("efa-direct", "efa"),
    ("cxi", "cxi"),
    ("verbs", "verbs;ofi_rxm"),
];

/// The folder that holds the fake `libfabric.so.1`.
///
/// # Panics
/// If it could not be built.
pub fn folder() -> &'static Path {
    let failure = include_str!(concat!(env!("OUT_DIR"), "/failure.txt"));
    assert!(failure.is_empty(), "the fake provider needs a C compiler and libfabric's headers:\n{failure}");
    Path::new(env!("OUT_DIR"))
}

/// This process's `LD_LIBRARY_PATH` with [`folder`] in front, to give to a child.
pub fn library_path() -> OsString {
    let mut path = folder().as_os_str().to_owned();
    if let Some(rest) = std::env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
        path.push(":");
        path.push(rest);
    }
    path
}
