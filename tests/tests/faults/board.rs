//! Lets a job's ranks signal each other without the transport that is under test.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use ofi_mtl::Endpoint;

pub(crate) const FOLDER_VARIABLE: &str = "OFI_MTL_TEST_BOARD";
const LOOK_EVERY: Duration = Duration::from_millis(2);

fn path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(FOLDER_VARIABLE).expect("this is a rank")).join(name)
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("the clock is set").as_micros() as u64
}

/// A symbolic link appears whole, so no reader sees half a number.
pub(crate) fn post_number(name: &str, number: u64) {
    std::os::unix::fs::symlink(number.to_string(), path(name)).expect("each name is posted once");
}

/// Records that something happens now.
pub(crate) fn post(name: &str) {
    post_number(name, now());
}

pub(crate) fn read(name: &str) -> Option<u64> {
    std::fs::read_link(path(name)).ok()?.to_str()?.parse().ok()
}

/// Waits without making progress, as a rank that computes.
pub(crate) fn wait(name: &str) -> u64 {
    loop {
        match read(name) {
            Some(number) => return number,
            None => std::thread::sleep(LOOK_EVERY),
        }
    }
}

pub(crate) fn wait_with_progress(name: &str, endpoint: &Endpoint) {
    while read(name).is_none() {
        if !endpoint.progress() {
            std::thread::sleep(LOOK_EVERY);
        }
    }
}

#[track_caller]
pub(crate) fn since(name: &str) -> Duration {
    let Some(then) = read(name) else { panic!("this came before {name:?}") };
    Duration::from_micros(now().saturating_sub(then))
}
