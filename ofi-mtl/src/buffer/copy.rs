//! Copies, chosen by size and, into shared memory, by what has lately been faster.

use std::cell::Cell;
use std::ptr::copy_nonoverlapping;

/// From here on the C library uses `rep movsb`, which some processors run three times slower
/// when the two ranges are not aligned alike, as a record's body and a user's buffer seldom are.
const BULK: usize = 2048;

/// The most that [`copy_short`] takes.
pub(crate) const SHORT: usize = 48;

/// Copies without a call, which would make the caller spill its registers.
///
/// # Safety
/// As for [`copy_nonoverlapping`], and `len` is at most [`SHORT`].
#[inline(always)]
pub(crate) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each arm's accesses lie below `len`.
    let part = |at: usize, bytes: usize| unsafe { copy_nonoverlapping(from.add(at), to.add(at), bytes) };
    if len.wrapping_sub(8) <= 8 {
        part(0, 8);
        part(len - 8, 8);
    } else if len > 16 {
        part(0, 16);
        part(len / 2 - 8, 16);
        part(len - 16, 16);
    } else if len >= 4 {
        part(0, 4);
        part(len - 4, 4);
    } else if len > 0 {
        part(0, 1);
        part(len / 2, 1);
        part(len - 1, 1);
    }
}

/// # Safety
/// As for [`copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match len {
            ..=SHORT => copy_short(from, to, len),
            BULK.. => bulk::copy(from, to, len, false),
            _ => copy_nonoverlapping(from, to, len),
        }
    }
}

#[inline(always)]
pub(crate) fn prefetch_for_writing(line: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch accesses nothing, whatever the address.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
    }
    let _ = line;
}

/// Copies bytes that another core will read.
///
/// Where the two cores share a cache, ordinary stores are twice as fast as those that bypass it.
/// Where they do not, bypassing it is three times as fast. A virtual machine hides which is the
/// case and changes it from minute to minute, so both are timed as they are used.
#[derive(Default)]
pub(crate) struct Publisher {
    /// Ticks per kilobyte, with ordinary stores and with bypassing ones.
    cost: [Cell<u64>; 2],
    copies: Cell<u32>,
}

impl Publisher {
    /// # Safety
    /// As for [`copy_nonoverlapping`].
    #[inline(always)]
    pub(crate) unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { if len < 2 * BULK { copy(from, to, len) } else { self.copy_timed(from, to, len) } }
    }

    #[inline(never)]
    unsafe fn copy_timed(&self, from: *const u8, to: *mut u8, len: usize) {
        let (bypass, start) = (self.choose(), bulk::ticks());
        // SAFETY: the caller's promise is passed on.
        unsafe { bulk::copy(from, to, len, bypass) };
        self.record(bypass, bulk::ticks().wrapping_sub(start) / (len as u64 >> 10));
    }

    /// Bypassing also slows the reader, so it has to win clearly. The loser is retried now and then.
    fn choose(&self) -> bool {
        let copies = self.copies.replace(self.copies.get().wrapping_add(1));
        let [cached, bypassing] = [self.cost[0].get(), self.cost[1].get()];
        if bypassing > 0 && cached > 2 * bypassing { !copies.is_multiple_of(64) } else { copies % 256 == 255 }
    }

    /// An interrupt or a page fault makes one copy slow, so the cost rises slowly and falls fast.
    fn record(&self, bypass: bool, sample: u64) {
        let cost = &self.cost[usize::from(bypass)];
        cost.set(match cost.get() {
            0 => sample,
            old if sample < old => (old + 3 * sample) / 4,
            old => old + (sample - old).min(old) / 8,
        });
    }
}

#[cfg(target_arch = "x86_64")]
mod bulk {
    use std::arch::x86_64::{
        _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256,
        _rdtsc,
    };
    use std::ptr::copy_nonoverlapping;

    const LINE: usize = 64;
    const AHEAD: usize = 1024;

    pub(super) fn ticks() -> u64 {
        // SAFETY: every x86-64 processor has this instruction.
        unsafe { _rdtsc() }
    }

    /// # Safety
    /// As for [`copy_nonoverlapping`], and `len` is at least a line.
    #[inline(never)]
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize, bypass: bool) {
        // SAFETY: the caller's promise is passed on, and the feature is checked.
        unsafe {
            match (is_x86_feature_detected!("avx2"), bypass) {
                (true, true) => lines::<true>(from, to, len),
                (true, false) => lines::<false>(from, to, len),
                (false, _) => copy_nonoverlapping(from, to, len),
            }
        }
    }

    #[target_feature(enable = "avx2")]
    unsafe fn lines<const BYPASS: bool>(from: *const u8, to: *mut u8, len: usize) {
        let head = to.addr().wrapping_neg() % LINE;
        let end = len - (len - head) % LINE;
        // SAFETY: every access is below `len`, and the stores in the loop are aligned. A prefetch
        // may name any address. The fence orders bypassing stores before whatever publishes them.
        unsafe {
            copy_nonoverlapping(from, to, head);
            for at in (head..end).step_by(LINE) {
                // Lines past the end may be another core's, and are left where they are.
                if at + AHEAD < end {
                    _mm_prefetch::<_MM_HINT_T0>(from.add(at + AHEAD).cast());
                    if !BYPASS {
                        super::prefetch_for_writing(to.add(at + AHEAD));
                    }
                }
                for half in [at, at + LINE / 2] {
                    let bytes = _mm256_loadu_si256(from.add(half).cast());
                    if BYPASS {
                        _mm256_stream_si256(to.add(half).cast(), bytes)
                    } else {
                        _mm256_store_si256(to.add(half).cast(), bytes)
                    }
                }
            }
            copy_nonoverlapping(from.add(end), to.add(end), len - end);
            if BYPASS {
                _mm_sfence();
            }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod bulk {
    pub(super) fn ticks() -> u64 {
        0
    }

    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize, _bypass: bool) {
        // SAFETY: the caller's promise is passed on.
        unsafe { std::ptr::copy_nonoverlapping(from, to, len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_and_alignment_is_copied_exactly() {
        let source: Vec<u8> = (0..6000u32).map(|at| (at % 251) as u8).collect();
        for len in (0..2 * SHORT).chain(BULK - 1..BULK + 66).chain([2 * BULK, 5001]) {
            for (offset, bypass) in (0..65).flat_map(|offset| [(offset, false), (offset, true)]) {
                let mut target = vec![255u8; len + 130];
                let (from, to) = (source[3..].as_ptr(), target[offset..].as_mut_ptr());
                // SAFETY: both vectors hold `len` bytes from there on.
                unsafe {
                    if bypass && len >= BULK { bulk::copy(from, to, len, true) } else { copy(from, to, len) }
                }
                assert_eq!(target[offset..offset + len], source[3..3 + len]);
                assert!(target[..offset].iter().chain(&target[offset + len..]).all(|&byte| byte == 255));
            }
        }
    }

    #[test]
    fn the_kind_of_store_follows_the_cores() {
        let publisher = Publisher::default();
        let bypassed = |cached, bypassing| {
            let copy = |_: &u32| {
                let bypass = publisher.choose();
                publisher.record(bypass, if bypass { bypassing } else { cached });
                bypass
            };
            (0..1000).filter(copy).count()
        };
        assert!(bypassed(130, 120) < 10);
        assert!(bypassed(700, 120) > 950);
        assert!(bypassed(130, 120) < 150);
    }
}
