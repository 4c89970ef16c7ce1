//! Message contents that show a byte which is misplaced, stale or another message's.

/// What a receive buffer holds before its message comes.
pub const UNTOUCHED: u8 = 0xa5;

fn word(seed: u64, index: usize) -> [u8; 8] {
    let mixed = (seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ index as u64)
        .wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed ^ (mixed >> 29)).to_le_bytes()
}

/// Fills `buffer` with the bytes of message `seed`. A shorter message is a prefix of a longer one.
pub fn fill(seed: u64, buffer: &mut [u8]) {
    let whole = buffer.len() / 8;
    let (words, rest) = buffer.as_chunks_mut::<8>();
    for (index, chunk) in words.iter_mut().enumerate() {
        *chunk = word(seed, index);
    }
    rest.copy_from_slice(&word(seed, whole)[..rest.len()]);
}

/// Message `seed`, `len` bytes long.
pub fn make(seed: u64, len: usize) -> Vec<u8> {
    let mut buffer = vec![0; len];
    fill(seed, &mut buffer);
    buffer
}

/// A receive buffer of [`UNTOUCHED`] bytes.
pub fn blank(len: usize) -> Vec<u8> {
    vec![UNTOUCHED; len]
}

/// Panics unless `bytes` are those of message `seed`.
#[track_caller]
pub fn verify(seed: u64, bytes: &[u8]) {
    let (words, rest) = bytes.as_chunks::<8>();
    let wrong = words.iter().enumerate().position(|(index, chunk)| *chunk != word(seed, index));
    let wrong = wrong.or((*rest != word(seed, words.len())[..rest.len()]).then_some(words.len()));
    if let Some(index) = wrong {
        panic!("message {seed} of {} bytes is wrong in the word at byte {}", bytes.len(), 8 * index);
    }
}

/// Panics unless `bytes` are all [`UNTOUCHED`].
#[track_caller]
pub fn verify_blank(bytes: &[u8]) {
    let written = bytes.iter().position(|&byte| byte != UNTOUCHED);
    assert_eq!(written, None, "a byte was written outside the message");
}
