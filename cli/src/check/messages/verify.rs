//! Holds what the receives got against MPI's matching rule.

use ofi_mtl::{ErrorKind, Status};

use super::channels::Channels;
use super::pattern::Receive;
use super::plan::Message;
use crate::check::payload::{compare, contents, is_blank};
use crate::check::tally::{Count, Tally};

/// How a receive ended.
pub(super) struct Ending {
    pub(super) result: ofi_mtl::Result<Status>,
    /// It was blank before, and may go on beyond the receive's room.
    pub(super) buffer: Vec<u8>,
    pub(super) probed: Option<Status>,
}

/// The messages that a rank is still owed, in the order of sending.
pub(super) struct Owed(pub(super) Vec<Message>);

impl Owed {
    /// Takes the receives in the order of posting.
    pub(super) fn settle(
        &mut self,
        channels: &Channels,
        Receive { pattern, room }: Receive,
        ending: Ending,
        tally: &mut Tally,
    ) -> Result<(), String> {
        let (status, is_truncated) = match ending.result {
            Ok(status) => (status, false),
            Err(error) => match error.status() {
                Some(status) if error.kind() == ErrorKind::Truncated => (status, true),
                _ => return Err(format!("failed: {error}")),
            },
        };
        // Which sender wins is open, but not which of its messages.
        let due = self.0.iter().position(|message| {
            pattern.fits(message) && channels.rank_in(message.context, message.from) == status.source()
        });
        let message = self.0.remove(due.ok_or_else(|| format!("got {status:?}, which nobody owes it"))?);
        if (status.tag(), status.bytes()) != (message.tag, message.len) {
            return Err(format!("got {status:?} instead of {message}"));
        }
        if let Some(probed) = ending.probed.filter(|&probed| probed != status) {
            return Err(format!("got {status:?} after its probe saw {probed:?}"));
        }
        if is_truncated != (message.len > room) {
            let not = if is_truncated { "" } else { "not " };
            return Err(format!("was {not}truncated, with room for {room} bytes of {message}"));
        }
        let (written, rest) = (ending.buffer.split_at_checked(message.len.min(room)))
            .ok_or_else(|| format!("got only {} bytes of {message}", ending.buffer.len()))?;
        if !is_blank(rest) {
            return Err(format!("had more than {} bytes written for {message}", written.len()));
        }
        // What a truncated receive leaves in its buffer is not promised.
        if !is_truncated {
            compare(written, &contents(message.key, message.len))
                .map_err(|fault| format!("got wrong contents for {message}: {fault}"))?;
            tally.add(Count::Bytes, message.len as u64);
        }
        tally.add(Count::Messages, true);
        tally.add(Count::Truncated, is_truncated);
        tally.add(Count::Empty, message.len == 0);
        tally.add(Count::NegativeTags, message.tag < 0);
        tally.add(Count::AnySource, pattern.from.is_none());
        tally.add(Count::AnyTag, pattern.tag.is_none());
        Ok(())
    }
}
