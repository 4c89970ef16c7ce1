//! What joining a job costs each rank.

use std::time::Instant;

use ofi_mtl::{Channel, Endpoint, op};

use crate::{Result, expect};

pub(crate) fn main() -> Result {
    let start = Instant::now();
    let endpoint = Endpoint::join()?;
    let (world, size) = (endpoint.world(), endpoint.size());
    // Joining waits for the last rank, so the first figure grows where ranks share cores.
    let (wall_ms, processor_ms) = (start.elapsed().as_secs_f64() * 1e3, processor_seconds()? * 1e3);
    world.barrier()?;

    exchange(&world, 1)?;
    let with_neighbours = resident_mebibytes()?;
    world.barrier()?;
    (1..size).try_for_each(|distance| exchange(&world, distance))?;
    let mut sums = [wall_ms, processor_ms, with_neighbours, resident_mebibytes()?];

    world.all_reduce(&mut sums, op::sum)?;
    if world.rank() == 0 {
        let [wall_ms, processor_ms, with_neighbours, with_all] = sums.map(|sum| sum / size as f64);
        println!("join-time-{size} {wall_ms:.3} ms");
        println!("join-processor-time-{size} {processor_ms:.3} ms");
        println!("resident-with-neighbours-{size} {with_neighbours:.3} MiB");
        println!("resident-with-all-{size} {with_all:.3} MiB");
    }
    Ok(endpoint.close()?)
}

/// Sends to the rank that far ahead, and receives from the one that far behind.
fn exchange(world: &Channel, distance: usize) -> Result {
    let (rank, size, mut word) = (world.rank(), world.size(), [0]);
    let behind = (rank + size - distance % size) % size;
    world.send((rank + distance) % size, 0, &[rank as u64])?;
    world.recv(behind, 0, &mut word)?;
    expect(word[0], behind as u64)
}

fn processor_seconds() -> Result<f64> {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    Ok(std::time::Duration::try_from(time)?.as_secs_f64())
}

fn resident_mebibytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    Ok(value.ok_or("/proc/self/status has no VmRSS")?.parse::<f64>()? / 1024.0)
}
