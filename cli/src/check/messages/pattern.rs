//! Chooses a rank's receives so that each gets a message, however the messages race.
//!
//! Receives are matched in the order of posting, and one sender's messages in the order of sending. So a
//! receive that fits the remaining messages of only one sender gets the first of them. One that fits
//! several senders' is posted once for each such message, which leaves the same messages for later
//! receives whichever comes first.

use std::fmt;

use fastrand::Rng;

use super::plan::Message;

/// The most room that the receives of one racing pattern may take together.
const MOST_ROOM: usize = 1 << 20;

/// What a receive asks for. `None` is the wildcard.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pattern {
    pub(super) context: usize,
    pub(super) from: Option<usize>,
    pub(super) tag: Option<i32>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Receive {
    pub(super) pattern: Pattern,
    pub(super) room: usize,
}

impl Pattern {
    pub(super) fn fits(self, message: &Message) -> bool {
        self.context == message.context
            && self.from.is_none_or(|from| from == message.from)
            && self.tag.map_or(message.tag >= 0, |tag| tag == message.tag)
    }

    fn fitting(message: &Message, rng: &mut Rng) -> Self {
        Self {
            context: message.context,
            from: (rng.u8(..4) > 0).then_some(message.from),
            tag: (message.tag < 0 || rng.u8(..4) > 0).then_some(message.tag),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let from = self.from.map_or("any rank".into(), |rank| format!("rank {rank}"));
        let tag = self.tag.map_or("any tag".into(), |tag| format!("tag {tag}"));
        write!(f, "a receive from {from} with {tag} on channel {}", self.context)
    }
}

/// One receive for each of `incoming`. If `in_order`, the nth is sure to get the nth message.
pub(super) fn receives(incoming: &[Message], in_order: bool, rng: &mut Rng) -> Vec<Receive> {
    let (mut left, mut receives) = (incoming.to_vec(), Vec::new());
    while !left.is_empty() {
        let aim = left[if in_order { 0 } else { rng.usize(..left.len()) }];
        let mut pattern = Pattern::fitting(&aim, rng);
        let fitting = || left.iter().filter(|message| pattern.fits(message));
        if fitting().any(|message| message.from != aim.from) {
            let (count, longest) =
                (fitting().count(), fitting().fold(0, |len, message| message.len.max(len)));
            if !in_order && count * longest <= MOST_ROOM {
                receives.extend((0..count).map(|_| Receive { pattern, room: room_for(longest, rng) }));
                left.retain(|message| !pattern.fits(message));
                continue;
            }
            pattern.from = Some(aim.from);
        }
        let first = left.iter().position(|message| pattern.fits(message)).expect("it fits its aim");
        receives.push(Receive { pattern, room: room_for(left.remove(first).len, rng) });
    }
    receives
}

fn room_for(len: usize, rng: &mut Rng) -> usize {
    match rng.u8(..32) {
        0 => len.saturating_sub(1),
        1 => rng.usize(..=len),
        2..8 => len + rng.usize(..100),
        // A short message in a buffer that could take a rendezvous.
        8 => len + (128 << 10),
        _ => len,
    }
}
