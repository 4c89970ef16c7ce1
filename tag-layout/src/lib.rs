#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

mod error;
mod layout;

use core::fmt;

pub use error::Error;
pub use layout::Layout;

/// Where a message's source travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// In the match bits, which needs nothing of the provider.
    SourceInTag,
    /// In the completion's data. The provider must match sources itself (`FI_DIRECTED_RECV`).
    SourceInData,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SourceInTag => "source-in-tag",
            Self::SourceInData => "source-in-data",
        })
    }
}

/// The messages that a user's receive can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SendKind {
    /// Carries its payload and expects no answer.
    Plain,
    /// Carries its payload and expects an [`InternalKind::SyncAck`] once matched.
    Sync,
    /// Asks to send a payload, and expects an [`InternalKind::Cts`] once matched.
    Rts,
}

/// The messages that no user's receive can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InternalKind {
    /// A synchronous send has been matched.
    SyncAck,
    /// The receiver is ready for a rendezvous's payload.
    Cts,
    /// Any other frame of the transport.
    Control,
    /// A rendezvous's payload.
    Data,
}

/// What MPI matches a message on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Envelope {
    /// The communicator's context.
    pub context: u32,
    /// The sender's rank.
    pub source: u32,
    /// The tag. Collectives use negative ones.
    pub tag: i32,
}

/// The `tag` and `ignore` arguments of `fi_trecv`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    /// What a message's bits must be, wherever they are not ignored.
    pub bits: u64,
    /// The bits that take no part in the match.
    pub ignore: u64,
}

impl Pattern {
    /// Whether a provider would give a message with these bits to this receive.
    #[inline]
    pub fn matches(&self, bits: u64) -> bool {
        (self.bits ^ bits) & !self.ignore == 0
    }
}

/// The meaning of a message's match bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Decoded {
    /// A user's send. Its source reads as 0 in [`Family::SourceInData`].
    User(SendKind, Envelope),
    /// One of the transport's own messages.
    Internal {
        /// Which one.
        kind: InternalKind,
        /// The peer that it names.
        peer: u32,
        /// The transfer that it belongs to.
        transfer: u64,
    },
}
