//! The one-sided figures. The window is made and freed outside the timing.

use ofi_mtl::Window;
use ofi_mtl::window::{Lock, Operation};

use super::pair::Pair;
use super::payload::expect;
use super::timing::per_iteration;
use crate::Failure;

const WINDOW_BYTES: usize = 4096;

fn on_window(
    pair: &mut Pair,
    mut work: impl FnMut(&Pair, &mut Window, u64) -> Result<(), Failure>,
) -> Result<f64, Failure> {
    let mut window = pair.world.window(WINDOW_BYTES)?;
    let seconds = per_iteration(pair, |pair, n| work(pair, &mut window, n))?;
    window.free()?;
    Ok(seconds)
}

/// Each rank puts `bytes` to the other, and both fence.
pub(super) fn put_fence(pair: &mut Pair, bytes: usize) -> Result<f64, Failure> {
    on_window(pair, |pair, window, n| {
        let (data, mut fences) = (&pair.outgoing[..bytes], window.fences()?);
        for _ in 0..n {
            fences.epoch(|epoch| epoch.put(pair.peer, 0, data))?;
        }
        Ok(())
    })
}

/// Under one shared lock, rank 0 adds to a word of rank 1's, and flushes after each addition.
pub(super) fn fetch_add(pair: &mut Pair, offset: usize) -> Result<f64, Failure> {
    on_window(pair, |pair, window, n| {
        if pair.rank == 0 {
            window.lock(pair.peer, Lock::Shared, |epoch| {
                let mut first = 0;
                for i in 0..n {
                    let old = epoch.fetch_and_op(pair.peer, offset, 1u64, Operation::Sum)?;
                    epoch.flush(pair.peer)?;
                    if i == 0 {
                        first = old;
                    }
                    if old != first + i {
                        return Ok(expect(old, first + i));
                    }
                }
                Ok(Ok(()))
            })??;
        }
        Ok(pair.world.barrier()?)
    })
}
