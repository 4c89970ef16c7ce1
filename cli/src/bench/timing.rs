//! How a piece of work is timed.

use std::time::Instant;

use super::pair::Pair;
use super::rounds;
use crate::Failure;

/// The seconds that one iteration takes: the median of the rounds. `work` runs as many as it is told.
pub(super) fn per_iteration(
    pair: &mut Pair,
    mut work: impl FnMut(&mut Pair, u64) -> Result<(), Failure>,
) -> Result<f64, Failure> {
    rounds::median(|n| timed(pair, |pair| work(pair, n)))
}

/// The seconds that `work` takes on both ranks, by rank 0's clock, so that both decide alike.
pub(super) fn timed(
    pair: &mut Pair,
    work: impl FnOnce(&mut Pair) -> Result<(), Failure>,
) -> Result<f64, Failure> {
    pair.world.barrier()?;
    let start = Instant::now();
    work(pair)?;
    pair.world.barrier()?;
    let mut seconds = [start.elapsed().as_secs_f64()];
    pair.world.broadcast(0, &mut seconds)?;
    Ok(seconds[0])
}
