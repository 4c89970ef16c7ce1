//! What a finished operation says of its message.

/// A message's sender, tag and length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Status {
    pub(crate) source: u32,
    pub(crate) tag: i32,
    pub(crate) bytes: usize,
}

impl Status {
    /// The sender's rank in the channel.
    #[inline]
    pub fn source(&self) -> usize {
        self.source as usize
    }

    /// The tag that the sender gave.
    #[inline]
    pub fn tag(&self) -> i32 {
        self.tag
    }

    /// The message's length in bytes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The message's length in elements, or `None` if it is no whole number of them.
    #[inline]
    pub fn count<T>(&self) -> Option<usize> {
        (self.bytes.checked_rem(size_of::<T>())? == 0).then(|| self.bytes / size_of::<T>())
    }
}
