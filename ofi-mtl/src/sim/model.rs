//! MPI's matching rule, stated plainly, as a check on a history of sends and receives.
//!
//! Timing decides which sender a wildcard gets. Everything else follows: in the order of posting,
//! each receive gets that sender's oldest message that it accepts and no earlier receive got.

use super::job::Job;
use super::memory::BLANK;
use crate::{ErrorKind, Result, Status};

/// Ranks here count in the job, not in the channel.
#[derive(Debug)]
pub(super) struct Message {
    pub(super) channel: usize,
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) tag: i32,
    pub(super) bytes: Vec<u8>,
    /// For a synchronous send that has succeeded: how many receives had been posted by then.
    pub(super) acknowledged_after: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Pattern {
    pub(super) channel: usize,
    pub(super) from: Option<usize>,
    pub(super) to: usize,
    pub(super) tag: Option<i32>,
}

impl Pattern {
    pub(super) fn accepts(&self, message: &Message) -> bool {
        (self.channel, self.to) == (message.channel, message.to)
            && self.from.is_none_or(|from| from == message.from)
            && self.tag.map_or(message.tag >= 0, |tag| tag == message.tag)
    }
}

/// A receive, a matched probe with its receive, or a probe.
#[derive(Debug)]
pub(super) struct Receive {
    pub(super) pattern: Pattern,
    pub(super) only_looks: bool,
    pub(super) ended: bool,
    /// The sender and tag of the message that it matched.
    pub(super) matched: Option<(usize, i32)>,
    /// The length that a probe gave.
    pub(super) probed: Option<usize>,
    /// With the buffer as it came back. `None` if its owner did not wait for that.
    pub(super) outcome: Option<(Result<Status>, Vec<u8>)>,
}

#[derive(Default)]
pub(super) struct History {
    pub(super) messages: Vec<Message>,
    pub(super) receives: Vec<Receive>,
}

impl History {
    /// The messages to `rank` that no receive is known to have got. Among those with one sender and
    /// tag, that is right in number.
    pub(super) fn unreceived(&self, rank: usize) -> Vec<&Message> {
        let mut left: Vec<_> = self.messages.iter().filter(|message| message.to == rank).collect();
        for receive in
            self.receives.iter().filter(|receive| receive.pattern.to == rank && !receive.only_looks)
        {
            let Some((from, tag)) = receive.matched else { continue };
            let exact = Pattern { from: Some(from), tag: Some(tag), ..receive.pattern };
            let index = left.iter().position(|message| exact.accepts(message));
            left.remove(
                index.unwrap_or_else(|| panic!("{receive:?} got a message twice, or one never sent")),
            );
        }
        left
    }

    /// `survived` says that the rank went on until it had received all that it could.
    pub(super) fn verify(&self, job: &Job, rank: usize, survived: bool) {
        let mut left: Vec<_> = self.messages.iter().filter(|message| message.to == rank).collect();
        for (serial, receive) in self.receives.iter().enumerate().filter(|(_, it)| it.pattern.to == rank) {
            // What a rank's last receives took is not known if it was killed.
            if !receive.ended {
                assert!(!survived, "{receive:?} never ended");
                return;
            }
            let oldest = |from| left.iter().position(|it| it.from == from && receive.pattern.accepts(it));
            let Some((from, tag)) = receive.matched else {
                receive.check_unmatched(
                    left.iter().filter(|message| !job.may_lose(message.from, rank)).copied(),
                );
                continue;
            };
            let index = oldest(from).unwrap_or_else(|| panic!("nothing that was sent matches {receive:?}"));
            let message = left[index];
            assert_eq!(tag, message.tag, "{receive:?} was overtaken, and should have got {message:?}");
            receive.check_against(message, job.may_lose(from, rank) || !survived);
            if !receive.only_looks {
                let early = message.acknowledged_after.is_some_and(|posted| posted <= serial);
                assert!(!early, "{message:?} was acknowledged before its receive was posted");
                left.remove(index);
            }
        }
        for message in left.iter().filter(|_| survived) {
            assert!(job.may_lose(message.from, rank), "{message:?} was lost");
            assert!(message.acknowledged_after.is_none(), "{message:?} was acknowledged but not received");
        }
    }
}

impl Receive {
    fn check_unmatched<'a>(&self, mut left: impl Iterator<Item = &'a Message>) {
        let Some((Err(error), buffer)) = &self.outcome else { return };
        match error.kind() {
            ErrorKind::Cancelled => assert!(buffer.iter().all(|&byte| byte == BLANK), "{self:?} was written"),
            ErrorKind::PeerClosed => {
                // A rank does not count itself among those who may still send.
                let missed = left.find(|message| message.from != message.to && self.pattern.accepts(message));
                assert!(missed.is_none(), "{self:?} failed, although its sender left {missed:?}");
            }
            _ => {}
        }
    }

    fn check_against(&self, message: &Message, may_fail: bool) {
        let len = message.bytes.len();
        // Under provider matching, a message's length can die with its sender.
        let probed_right = self.probed.is_none_or(|probed| probed == len || may_fail && probed == 0);
        assert!(probed_right, "{self:?} should have found {message:?}");
        let Some((result, buffer)) = &self.outcome else { return };
        let status = match result {
            Ok(status) => *status,
            Err(error) if error.kind() == ErrorKind::Truncated => error.status().unwrap(),
            Err(error) => {
                let excused = may_fail && error.kind() != ErrorKind::Cancelled;
                return assert!(excused, "{self:?} had matched {message:?}");
            }
        };
        let (filled, rest) = buffer.split_at(len.min(buffer.len()));
        assert!(
            (status.bytes, result.is_err()) == (len, len > buffer.len())
                && message.bytes.starts_with(filled)
                && rest.iter().all(|&byte| byte == BLANK),
            "{self:?} should have got {message:?}"
        );
    }
}
