//! The buffers that are sent, and the stamps that prove their arrival.

use std::ops::{Deref, DerefMut};

use crate::Failure;

const PAGE: usize = 4096;
pub(super) const WORD: usize = size_of::<u64>();

/// Bytes that start on a page boundary, and whose pages are all in memory.
pub(super) struct Pages {
    bytes: Vec<u8>,
    start: usize,
}

impl Pages {
    pub(super) fn new(len: usize, fill: u8) -> Result<Self, Failure> {
        let mut bytes = Vec::<u8>::new();
        bytes
            .try_reserve_exact(len + PAGE)
            .map_err(|_| format!("there is no memory for a buffer of {len} bytes; measure smaller sizes"))?;
        let start = bytes.as_ptr().addr().wrapping_neg() % PAGE;
        bytes.resize(start + len, fill);
        Ok(Self { bytes, start })
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}

/// Writes `value` at every `stride` bytes, rounded up to whole words, wherever a word fits.
#[inline]
pub(super) fn stamp(message: &mut [u8], stride: usize, value: u64) {
    let (words, mut at) = (message.as_chunks_mut().0, 0);
    while let Some(word) = words.get_mut(at) {
        *word = value.to_ne_bytes();
        at += stride.div_ceil(WORD);
    }
}

/// Reads back what [`stamp`] wrote.
#[inline]
pub(super) fn check(message: &[u8], stride: usize, value: u64) -> Result<(), Failure> {
    let (words, mut at) = (message.as_chunks().0, 0);
    while let Some(&word) = words.get(at) {
        expect(u64::from_ne_bytes(word), value)?;
        at += stride.div_ceil(WORD);
    }
    Ok(())
}

#[inline]
pub(super) fn expect(got: u64, wanted: u64) -> Result<(), Failure> {
    if got == wanted { Ok(()) } else { Err(wrong_payload(got, wanted)) }
}

#[cold]
fn wrong_payload(got: u64, wanted: u64) -> Failure {
    format!("a message held {got} instead of {wanted}; run `ofi-mtl check` on this path").into()
}
