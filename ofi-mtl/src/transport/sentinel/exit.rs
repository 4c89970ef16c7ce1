//! The end of a process in our pid space.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};

use super::poller::{Poller, Token};
use crate::transport::process::{self, ProcessId};

/// How often to look at a process for which there is no pidfd, for want of descriptors or because
/// the kernel is older than 5.3. Without one, a zombie is noticed only once it is reaped.
const RETRY: Duration = Duration::from_millis(250);

pub(super) struct Exit {
    pid: Pid,
    /// Known only if we read it on the same clock as its owner did.
    start_time: Option<u64>,
    pidfd: Option<OwnedFd>,
    pub(super) due: Duration,
}

impl Exit {
    /// `None` if the process's pid means nothing here.
    pub(super) fn new(process: &ProcessId, me: &ProcessId) -> Option<Self> {
        let pid = Pid::from_raw(process.pid.try_into().ok()?).filter(|_| me.same_pid_space(process))?;
        let start_time = (process.time_namespace == me.time_namespace).then_some(process.start_time);
        Some(Self { pid, start_time, pidfd: None, due: Duration::ZERO })
    }

    pub(super) fn has_happened(&mut self, now: Duration, poller: &Poller, token: Token) -> bool {
        if self.pidfd.is_none() && now >= self.due {
            let pidfd = pidfd_open(self.pid, PidfdFlags::empty());
            // If the pid still has its owner after the open, the pidfd names that owner.
            let reused = self.pid_is_reused();
            if matches!(reused, Ok(true)) || test_kill_process(self.pid) == Err(Errno::SRCH) {
                return true;
            }
            self.pidfd = pidfd.ok().filter(|pidfd| reused.is_ok() && poller.add_reader(pidfd, token).is_ok());
            self.due = if self.pidfd.is_some() { Duration::MAX } else { now + RETRY };
        }
        // A pidfd turns readable when the last thread has ended, reaped or not.
        self.pidfd.as_ref().is_some_and(|pidfd| {
            poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        })
    }

    /// Fails if it is worth asking again.
    fn pid_is_reused(&self) -> io::Result<bool> {
        // A /proc that was mounted in another pid namespace has other processes under these numbers.
        let proc_is_ours =
            fs::read_link("/proc/self").is_ok_and(|me| me == Path::new(&std::process::id().to_string()));
        let Some(expected) = self.start_time.filter(|_| proc_is_ours) else { return Ok(false) };
        match process::start_time(self.pid.as_raw_pid()) {
            Ok(start_time) => Ok(start_time != expected),
            // `hidepid` hides other users' processes.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) =>
            {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}
