//! What the multi-process tests share: the routes that a job can take, payloads, and test networks.

#[cfg(doctest)]
mod manual;
mod network;
pub mod payload;
mod route;

pub use network::{Network, run};
pub use route::Route;

/// Says why a test, or a part of it, is left out. The harness does not hide this line.
pub fn skip(reason: impl std::fmt::Display) {
    use std::io::Write;
    if ofi_mtl::testing::rank().is_none() {
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        let _ = std::io::stderr().write_all(format!("skipped in {test}: {reason}\n").as_bytes());
    }
}

/// The figure of a line such as `VmRSS` in this process's status, in bytes.
pub fn memory(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kibibytes = line.and_then(|line| line.trim().strip_suffix(" kB")?.parse::<usize>().ok());
    kibibytes.expect("the field is a size") << 10
}
