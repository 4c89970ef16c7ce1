//! The messages of a round, which every rank works out alike.

use std::fmt;

use fastrand::Rng;
use ofi_mtl::Limits;

pub(super) const CONTEXTS: usize = 4;
/// No message has this tag.
pub(super) const UNUSED_TAG: i32 = 99;
/// Once a round's messages add up to this, the rest are small. It keeps memory flat.
const BYTES_PER_ROUND: usize = 6 << 20;
/// The sizes at which a transport changes its ways, besides the eager limit.
const EDGES: [usize; 5] = [0, 48, 4 << 10, 16 << 10, 64 << 10];

/// The order of a round's operations. Each allows only the blocking calls that cannot deadlock in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    /// No rank blocks before its receives are posted, so sends may block. A barrier may part the two.
    ReceivesFirst { barrier: bool },
    /// No rank blocks before its sends are started, so receives and probes may block.
    SendsFirst { barrier: bool },
    /// Sends and receives are mixed, and none blocks.
    Mixed,
    /// All ranks take the messages in one order, so both sides may block.
    Lockstep,
}

/// Ranks are the world's, whatever the context.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) context: usize,
    pub(super) tag: i32,
    pub(super) len: usize,
    /// Decides the contents.
    pub(super) key: u64,
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, context, tag, len, .. } = self;
        write!(f, "the message of {len} bytes from rank {from} with tag {tag} on channel {context}")
    }
}

pub(super) struct Plan {
    pub(super) shape: Shape,
    /// Each rank sends its own in this order.
    pub(super) messages: Vec<Message>,
}

/// What all ranks have agreed on.
pub(super) struct Planner {
    pub(super) ranks: usize,
    pub(super) limits: Limits,
}

impl Planner {
    fn tags(&self) -> [i32; 8] {
        [0, 1, -1, 2, self.limits.max_tag, self.limits.min_tag, 3, -2]
    }

    pub(super) fn plan(&self, rng: &mut Rng) -> Plan {
        let shape = match rng.u8(..6) {
            0 | 1 => Shape::ReceivesFirst { barrier: rng.bool() },
            2 | 3 => Shape::SendsFirst { barrier: rng.bool() },
            4 => Shape::Mixed,
            _ => Shape::Lockstep,
        };
        // Some rounds have one sender, one receiver or both, so that queues and rings fill up.
        let [sender, receiver] = [(); 2].map(|()| (rng.u8(..4) == 0).then(|| rng.usize(..self.ranks)));
        let most = if sender.or(receiver).is_some() { 400 } else { (8 * self.ranks).max(64) };
        // Half of a provider's queue is left for the receives that are there to be cancelled.
        let most = most.min(self.limits.max_pending_receives.map_or(most, |room| room / 2)).max(1);
        // With few tags and contexts, more messages compete for one receive.
        let (tags, contexts) = (self.tags(), rng.usize(1..=CONTEXTS));
        let (tags, first_context) = (&tags[..rng.usize(1..=tags.len())], rng.usize(..CONTEXTS));
        let mut budget = if rng.u8(..4) == 0 { 0 } else { BYTES_PER_ROUND };

        let count = rng.usize(1..=most);
        let message = |_| {
            let len = if budget == 0 { rng.usize(..100) } else { self.length(rng) };
            budget = budget.saturating_sub(len);
            Message {
                from: sender.unwrap_or_else(|| rng.usize(..self.ranks)),
                to: receiver.unwrap_or_else(|| rng.usize(..self.ranks)),
                context: (first_context + rng.usize(..contexts)) % CONTEXTS,
                tag: tags[rng.usize(..tags.len())],
                len,
                key: rng.u64(..),
            }
        };
        Plan { shape, messages: (0..count).map(message).collect() }
    }

    fn length(&self, rng: &mut Rng) -> usize {
        // A header may count towards a limit, so the wider spread looks for the edge behind it.
        let spread = if rng.bool() { 1 } else { 96 };
        let offset = rng.isize(-spread..=spread);
        match rng.u8(..200) {
            0 => rng.usize(1 << 20..5 << 20),
            1..20 => self.limits.eager_limit.saturating_add_signed(offset),
            20..100 => EDGES[rng.usize(..EDGES.len())].saturating_add_signed(offset),
            _ => {
                let bits = rng.u32(..20);
                rng.usize(..1 << bits)
            }
        }
    }
}
