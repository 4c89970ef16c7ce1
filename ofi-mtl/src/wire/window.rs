//! The bodies of the records about windows.
//!
//! Each such record's arguments are the receiver's id for the window, the sender's rank in it, and
//! the low bits of the number of fences that the sender had finished.

use bytemuck::{Pod, Zeroable};

/// What a request asks. Those from `PUT` to `SWAP` are followed by their operands.
pub(crate) mod verb {
    pub(crate) const PUT: u8 = 1;
    /// Answered with the bytes. An empty one is a flush.
    pub(crate) const GET: u8 = 2;
    pub(crate) const ACCUMULATE: u8 = 3;
    /// Answered with the old elements.
    pub(crate) const FETCH: u8 = 4;
    /// Answered with the old element.
    pub(crate) const SWAP: u8 = 5;
    /// The flag asks for an exclusive lock.
    pub(crate) const LOCK: u8 = 6;
    /// The flag asks for an empty answer.
    pub(crate) const UNLOCK: u8 = 7;
    /// The sender has entered the next fence.
    pub(crate) const FENCE: u8 = 8;
    /// The sender's access epoch is over.
    pub(crate) const COMPLETE: u8 = 9;
}

/// A target takes an origin's requests in order, and answers them in order.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Request {
    pub(crate) verb: u8,
    pub(crate) element: u8,
    pub(crate) operation: u8,
    pub(crate) flag: u8,
    pub(crate) unused: u32,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    /// What a `SWAP` compares with.
    pub(crate) expected: u64,
}

impl Request {
    pub(crate) fn new(verb: u8, flag: bool) -> Self {
        Self { verb, flag: flag.into(), ..Self::default() }
    }

    pub(crate) fn is_answered(&self) -> bool {
        matches!(self.verb, verb::GET | verb::FETCH | verb::SWAP)
            || self.verb == verb::UNLOCK && self.flag != 0
    }

    /// Whether the target may have to hold it back, and so all that follows it.
    pub(crate) fn may_wait(&self) -> bool {
        self.verb >= verb::LOCK
    }

    /// What the target holds for its answer. A `GET` is answered straight from the window.
    pub(crate) fn answer_cost(&self) -> usize {
        match self.verb {
            verb::FETCH | verb::SWAP => OVERHEAD + self.len as usize,
            _ if self.is_answered() => OVERHEAD,
            _ => 0,
        }
    }
}

/// What a request or an answer costs to hold, besides its bytes.
pub(crate) const OVERHEAD: usize = 64;
/// An origin sends this much before it knows that the target need not hold it back.
pub(crate) const EARLY_LIMIT: usize = 16 << 10;
/// Each end of a lane sends this much that the other has not confirmed. Providers would take far more,
/// and keep a copy of it.
pub(crate) const FLIGHT_LIMIT: usize = 1 << 20;
/// An origin waits for answers that cost this much at most.
pub(crate) const ANSWER_LIMIT: usize = 512 << 10;

/// Why a rank left a window, or was refused a lock.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Fault {
    pub(crate) cause: u32,
    /// As numbered in its job.
    pub(crate) culprit: u32,
}
