/// A value that does not fit. Each message names the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The provider's match bits are too few or too many.
    #[error("a layout needs 48 to 64 match bits, not {0}")]
    Width(u32),
    /// The demanded tag width is impossible.
    #[error("a tag has 1 to 32 bits, sign included, not {0}")]
    TagBits(u32),
    /// The job is larger than any layout allows.
    #[error("a job of {ranks} ranks is above the limit of {max}")]
    Ranks {
        /// The job's size.
        ranks: u32,
        /// The largest size.
        max: u32,
    },
    /// The fields do not fit side by side.
    #[error(
        "{ranks} ranks, {tag_bits}-bit tags and 4096 contexts need {needed} match bits, \
         and the limit is {width}"
    )]
    NoRoom {
        /// The job's size.
        ranks: u32,
        /// The narrowest tag that would do.
        tag_bits: u32,
        /// The width that would hold them.
        needed: u32,
        /// The width on offer.
        width: u32,
    },
    /// The context is too large.
    #[error("context {context} is above the limit of {max}")]
    Context {
        /// The context given.
        context: u32,
        /// The largest one.
        max: u32,
    },
    /// The source is too large.
    #[error("source {rank} is above the limit of {max}")]
    Source {
        /// The source given.
        rank: u32,
        /// The largest one.
        max: u32,
    },
    /// The tag is out of range.
    #[error("tag {tag} is outside the limits of {min} to {max}")]
    Tag {
        /// The tag given.
        tag: i32,
        /// The smallest one.
        min: i32,
        /// The largest one.
        max: i32,
    },
    /// The peer of an internal message is too large.
    #[error("peer {peer} is above the limit of {max}")]
    Peer {
        /// The peer given.
        peer: u32,
        /// The largest one.
        max: u32,
    },
    /// The transfer of an internal message is too large.
    #[error("transfer {transfer} is above the limit of {max}")]
    Transfer {
        /// The transfer given.
        transfer: u64,
        /// The largest one.
        max: u64,
    },
    /// No message of this layout has these bits.
    #[error("{bits:#018x} is no message in this {width}-bit layout")]
    Undefined {
        /// The bits given.
        bits: u64,
        /// The layout's width.
        width: u32,
    },
}
