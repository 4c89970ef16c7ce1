//! A ping-pong of one word, on ofi-mtl or on anything else, timed as `ofi-mtl bench` times `latency-8`.

use std::time::Instant;

use ofi_mtl::{Channel, Endpoint};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{Result, expect, rounds};

const TAG: i32 = 1;

/// One end of a way between two ranks.
pub(crate) trait Wire {
    fn send(&mut self, word: u64) -> Result;
    fn recv(&mut self) -> Result<u64>;
}

struct ToPeer(Channel, usize);

impl Wire for ToPeer {
    fn send(&mut self, word: u64) -> Result {
        Ok(self.0.send(self.1, TAG, &[word])?)
    }

    fn recv(&mut self) -> Result<u64> {
        let mut word = [0];
        self.0.recv(self.1, TAG, &mut word)?;
        Ok(word[0])
    }
}

pub(crate) fn main(trips: Option<u64>) -> Result {
    let endpoint = Endpoint::join()?;
    let (world, rank, size) = (endpoint.world(), endpoint.rank(), endpoint.size());
    if size < 2 {
        return Err("this needs two ranks or more; start it with `ofi-mtl run -n 2`".into());
    }
    // The idle ranks talk to both active ones first, so that those have links to them.
    if rank < 2 {
        for idle in 2..size {
            world.recv(idle, TAG, &mut [0u64])?;
            world.send(idle, TAG, &[0u64])?;
        }
    } else {
        for active in 0..2 {
            world.send(active, TAG, &[0u64])?;
            world.recv(active, TAG, &mut [0u64])?;
        }
    }
    world.barrier()?;
    if rank < 2 {
        pin(rank)?;
        run(&mut ToPeer(world.clone(), 1 - rank), rank, trips, &format!("latency-8-with-{}-idle", size - 2))?;
    }
    // An idle rank waits for one message, since a barrier would disturb the active ones.
    match rank {
        0 => (2..size).try_for_each(|idle| world.send(idle, TAG, &[0u64]))?,
        1 => {}
        _ => drop(world.recv(0, TAG, &mut [0u64])?),
    }
    Ok(endpoint.close()?)
}

/// `ofi-mtl run` pins no rank of a job that has more ranks than there are cores.
fn pin(rank: usize) -> Result {
    let allowed = sched_getaffinity(None)?;
    if allowed.count() > 1 {
        let mut own = CpuSet::new();
        (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed.is_set(cpu))
            .skip(rank)
            .take(1)
            .for_each(|cpu| own.set(cpu));
        sched_setaffinity(None, &own)?;
    }
    Ok(())
}

/// Makes the trips, or else prints the latency under `name`. Rank 0 sends the last message.
pub(crate) fn run(wire: &mut impl Wire, rank: usize, trips: Option<u64>, name: &str) -> Result {
    let mut round = |trips| timed(wire, rank, trips);
    match trips {
        Some(trips) => drop(round(trips)?),
        None => {
            let seconds = rounds::median(round)?;
            if rank == 0 {
                println!("{name} {:.3} us", seconds / 2.0 * 1e6);
            }
        }
    }
    Ok(())
}

/// The seconds by rank 0's clock. The first trip brings the two ranks together.
fn timed(wire: &mut impl Wire, rank: usize, trips: u64) -> Result<f64> {
    bounce(wire, rank, 1)?;
    let start = Instant::now();
    bounce(wire, rank, trips)?;
    let seconds = start.elapsed().as_secs_f64();
    if rank == 0 { wire.send(seconds.to_bits()).map(|()| seconds) } else { wire.recv().map(f64::from_bits) }
}

fn bounce(wire: &mut impl Wire, rank: usize, trips: u64) -> Result {
    (0..2 * trips).try_for_each(|turn| {
        if turn % 2 == rank as u64 { wire.send(turn) } else { expect(wire.recv()?, turn) }
    })
}
