//! How a piece of work is timed.

use std::time::Instant;

use super::pair::Pair;
use crate::Failure;

const ROUNDS: usize = 5;
/// The iterations of a round are doubled until it takes this long.
const SHORTEST_ROUND_SECONDS: f64 = 0.03;

/// The seconds that one iteration takes: the median of the rounds. `work` runs as many as it is told.
pub(super) fn per_iteration(
    pair: &mut Pair,
    mut work: impl FnMut(&mut Pair, u64) -> Result<(), Failure>,
) -> Result<f64, Failure> {
    let mut round = |n| timed(pair, |pair| work(pair, n));
    // The first round pays for connections and page faults.
    round(1)?;
    let mut n = 1;
    while round(n)? < SHORTEST_ROUND_SECONDS {
        n *= 2;
    }
    let mut rounds = [0.0; ROUNDS];
    for seconds in &mut rounds {
        *seconds = round(n)? / n as f64;
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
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
