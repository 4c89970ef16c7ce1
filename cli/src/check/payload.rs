//! Contents in which a changed, moved or foreign byte shows.

/// What a buffer holds where nothing may be written.
pub(super) const BLANK: u8 = 0xa5;

/// The `len` bytes that belong to `key`.
pub(super) fn contents(key: u64, len: usize) -> Vec<u8> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let (mut bytes, mut state) = (vec![0; len.next_multiple_of(8)], key);
    for word in bytes.as_chunks_mut().0 {
        state = state.wrapping_add(ODD);
        *word = (state ^ (state >> 29)).to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

/// Says where `got` first differs from `wanted`, which is as long.
pub(super) fn compare(got: &[u8], wanted: &[u8]) -> Result<(), String> {
    if got == wanted {
        return Ok(());
    }
    let mut wrong = (0..got.len()).filter(|&at| got[at] != wanted[at]);
    let first = wrong.next().unwrap_or_default();
    let (got, wanted, more) = (got[first], wanted[first], wrong.count());
    Err(format!("byte {first} is {got:#04x} instead of {wanted:#04x}, and {more} more are wrong"))
}

/// Whether nothing was written to `bytes`.
pub(super) fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| *chunk == [BLANK; 4096][..chunk.len()])
}
