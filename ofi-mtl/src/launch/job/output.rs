//! Collects or passes on the ranks' output, on a thread of its own so that a slow reader of it holds up
//! neither signals nor the exchange of addresses.

use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, read, write};

/// A longer line is passed on in pieces. It is also the most that a pipe holds.
const MAX_LINE: usize = 1 << 20;
/// How much of each stream a report keeps.
const MAX_CAPTURED: usize = 16 << 20;
/// How long a terminal waits for the rest of a line, which may be a prompt.
const PROMPT_DELAY: Duration = Duration::from_millis(100);

/// One rank's standard output or error.
struct Stream {
    pipe: Option<OwnedFd>,
    /// `None` when capturing.
    sink: Option<BorrowedFd<'static>>,
    /// How long part of a line is held back; `None` is until it is whole.
    patience: Option<Duration>,
    held: Vec<u8>,
    due: Option<Instant>,
    failure: Option<Errno>,
}

impl Stream {
    fn read(&mut self, buffer: &mut [u8]) {
        let Some(pipe) = &self.pipe else { return };
        let bytes = match read(pipe, &mut *buffer) {
            Err(Errno::AGAIN | Errno::INTR) => return,
            Ok(0) | Err(_) => return self.pipe = None,
            Ok(length) => &buffer[..length],
        };
        self.held.extend(bytes);
        if self.sink.is_none() {
            return self.keep_tail(2 * MAX_CAPTURED);
        }
        match bytes.iter().rev().position(|&byte| byte == b'\n') {
            Some(unfinished) => self.pass_on(self.held.len() - unfinished),
            None if self.held.len() >= MAX_LINE => self.pass_on(self.held.len()),
            None => {}
        }
        if !self.held.is_empty() && self.due.is_none() {
            self.due = self.patience.map(|patience| Instant::now() + patience);
        }
    }

    fn keep_tail(&mut self, when_over: usize) {
        if self.held.len() > when_over {
            self.held.drain(..self.held.len() - MAX_CAPTURED);
        }
    }

    fn pass_on(&mut self, length: usize) {
        let Some(sink) = self.sink else { return };
        self.due = None;
        match write_all(sink, &self.held[..length]) {
            Ok(()) => drop(self.held.drain(..length)),
            Err(cause) => {
                // The rank now meets a closed pipe, just as it would without a launcher.
                self.pipe = None;
                self.held.clear();
                self.failure = Some(cause).filter(|&cause| cause != Errno::PIPE);
            }
        }
    }
}

fn write_all(sink: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match write(sink, bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&sink, PollFlags::OUT)], None)),
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

/// What each rank wrote to its standard output and error, if that was captured.
type Captured = Vec<[Vec<u8>; 2]>;

pub(super) struct Pump {
    job_running: PipeWriter,
    result: Receiver<io::Result<Captured>>,
}

impl Pump {
    pub(super) fn start(pipes: Vec<[Option<OwnedFd>; 2]>, capture: bool) -> io::Result<Self> {
        let alone = pipes.len() == 1;
        let mut streams = Vec::new();
        for pair in pipes {
            for (pipe, sink) in pair.into_iter().zip([rustix::stdio::stdout(), rustix::stdio::stderr()]) {
                pipe.iter().try_for_each(|pipe| ioctl_fionbio(pipe, true))?;
                let patience = (alone || sink.is_terminal()).then_some(PROMPT_DELAY);
                let sink = (!capture).then_some(sink);
                streams.push(Stream { pipe, sink, patience, held: Vec::new(), due: None, failure: None });
            }
        }
        let (job_ended, job_running) = io::pipe()?;
        let (sender, result) = mpsc::channel();
        std::thread::Builder::new()
            .name("ofi-mtl-output".to_owned())
            .spawn(move || drop(sender.send(pump(streams, &job_ended))))?;
        Ok(Self { job_running, result })
    }

    /// Takes what is in the pipes now, without waiting for a stray process to close them.
    /// Gives up after `limit` on a reader that does not read.
    pub(super) fn finish(self, limit: Duration) -> io::Result<Captured> {
        drop(self.job_running);
        self.result.recv_timeout(limit).unwrap_or(Ok(Vec::new()))
    }
}

fn pump(mut streams: Vec<Stream>, job_ended: &PipeReader) -> io::Result<Captured> {
    let mut buffer = vec![0; MAX_LINE];
    while let Some(ready) = wait(&streams, job_ended)? {
        ready.into_iter().for_each(|index| streams[index].read(&mut buffer));
        let now = Instant::now();
        for stream in streams.iter_mut().filter(|stream| stream.due.is_some_and(|due| due <= now)) {
            stream.pass_on(stream.held.len());
        }
    }
    streams.iter_mut().for_each(|stream| stream.read(&mut buffer));
    // Output with no final newline goes last, so that it runs into no other rank's line.
    for stream in &mut streams {
        stream.pass_on(stream.held.len());
        stream.keep_tail(MAX_CAPTURED);
    }
    if let Some(cause) = streams.iter().find_map(|stream| stream.failure) {
        return Err(cause.into());
    }
    let take = |stream: &mut Stream| std::mem::take(&mut stream.held);
    Ok(streams.chunks_mut(2).map(|pair| [take(&mut pair[0]), take(&mut pair[1])]).collect())
}

/// Sleeps until there is something to do. Returns the readable streams, or `None` at the job's end.
fn wait(streams: &[Stream], job_ended: &PipeReader) -> io::Result<Option<Vec<usize>>> {
    let (indices, mut watched): (Vec<_>, Vec<_>) = streams
        .iter()
        .enumerate()
        .filter_map(|(index, stream)| Some((index, PollFd::new(stream.pipe.as_ref()?, PollFlags::IN))))
        .unzip();
    watched.push(PollFd::new(job_ended, PollFlags::IN));
    let due = streams.iter().filter_map(|stream| stream.due).min();
    let limit = due.and_then(|due| Timespec::try_from(due.saturating_duration_since(Instant::now())).ok());
    rustix::io::retry_on_intr(|| poll(&mut watched, limit.as_ref()))?;
    let is_ready = |position: usize| !watched[position].revents().is_empty();
    let ready = (0..indices.len()).filter(|&position| is_ready(position)).map(|position| indices[position]);
    Ok((!is_ready(indices.len())).then(|| ready.collect()))
}
