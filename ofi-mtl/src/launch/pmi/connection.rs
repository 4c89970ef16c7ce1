//! A rank's socket to a PMI-1 server, on which every wait has a deadline.

use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, sockopt};

use super::wire::Line;
use crate::launch::failure;
use crate::{Error, ErrorKind, Result};

/// A copy of the descriptor that `PMI_FD` names, if that can be a launcher's socket.
pub(in crate::launch) fn inherited_socket(number: &str) -> Result<OwnedFd> {
    let stale = || {
        failure(format!(
            "PMI_FD={number} is not an open socket to a launcher; let every wrapper pass on descriptors \
             (sudo and Python's subprocess close them), or unset PMI_FD and PMI_SIZE to run alone"
        ))
    };
    let raw: RawFd = number.parse().map_err(|_| stale())?;
    // SAFETY: reading the flags of a descriptor, open or not, has no effect.
    if unsafe { libc::fcntl(raw, libc::F_GETFD) } < 0 {
        return Err(stale());
    }
    // SAFETY: it is open, and nothing in this library closes it.
    let socket = unsafe { BorrowedFd::borrow_raw(raw) };
    if sockopt::socket_domain(socket) != Ok(AddressFamily::UNIX)
        || sockopt::socket_type(socket) != Ok(SocketType::STREAM)
    {
        return Err(stale());
    }
    // A child of this rank must not speak for it.
    fcntl_setfd(socket, FdFlags::CLOEXEC).map_err(lost)?;
    socket.try_clone_to_owned().map_err(lost)
}

pub(super) struct Connection {
    socket: OwnedFd,
    input: Vec<u8>,
    /// Replies still to come for requests that were given up on.
    overdue: usize,
}

impl Connection {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self { socket, input: Vec::new(), overdue: 0 }
    }

    pub(super) fn dial(address: &str, deadline: Instant) -> Result<Self> {
        let unreachable = |cause: std::io::Error| {
            failure(format!(
                "cannot reach the launcher at PMI_PORT={address}: {cause}; start the job again, \
                 or unset PMI_PORT to run alone"
            ))
        };
        let mut outcome = Err(std::io::ErrorKind::AddrNotAvailable.into());
        for candidate in address.to_socket_addrs().map_err(unreachable)? {
            let left = deadline.saturating_duration_since(Instant::now());
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&candidate, left));
        }
        outcome.map(|stream| Self::new(stream.into())).map_err(unreachable)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.overdue == 0
    }

    /// Sends a request and returns its reply, which must be the command `expected`.
    pub(super) fn ask(&mut self, request: &str, expected: &str, deadline: Instant) -> Result<Line> {
        // Servers expect one request at a time, and a late reply must not pass for this one's.
        while self.overdue > 0 {
            self.read_line(deadline)?;
            self.overdue -= 1;
        }
        self.write(format!("{request}\n").as_bytes(), deadline)?;
        self.overdue = 1;
        let reply = self.read_line(deadline)?;
        self.overdue = 0;
        if reply.field("cmd") == Some(expected) { Ok(reply) } else { Err(refusal(request, &reply)) }
    }

    pub(super) fn read_line(&mut self, deadline: Instant) -> Result<Line> {
        loop {
            if let Some(line) = Line::take(&mut self.input).map_err(|_| lost("its reply is not PMI-1"))? {
                return Ok(line);
            }
            self.wait(PollFlags::IN, deadline)?;
            let mut bytes = [0; 2048];
            match recv(&self.socket, &mut bytes, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(lost("it hung up")),
                Ok((length, _)) => self.input.extend(&bytes[..length]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(cause) => return Err(lost(cause)),
            }
        }
    }

    fn write(&self, mut bytes: &[u8], deadline: Instant) -> Result<()> {
        while !bytes.is_empty() {
            match send(&self.socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(length) => bytes = &bytes[length..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::OUT, deadline)?,
                Err(cause) => return Err(lost(cause)),
            }
        }
        Ok(())
    }

    fn wait(&self, event: PollFlags, deadline: Instant) -> Result<()> {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).map_err(lost)?;
        match poll(&mut [PollFd::new(&self.socket, event)], Some(&left)) {
            Ok(0) => Err(Error::new(
                ErrorKind::TimedOut,
                "the launcher did not answer in time; check that it is running and not stopped",
            )),
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(cause) => Err(lost(cause)),
        }
    }
}

pub(super) fn refusal(request: &str, reply: &Line) -> Error {
    failure(format!(
        "the launcher answered `{:.200}` to `{request:.60}`; start the job with `ofi-mtl run`, mpiexec, \
         mpirun or srun",
        reply.text().escape_debug().to_string()
    ))
}

fn lost(cause: impl std::fmt::Display) -> Error {
    failure(format!(
        "cannot talk to the launcher: {cause}; see its output for why, and let only one program \
         of each rank join the job"
    ))
}
