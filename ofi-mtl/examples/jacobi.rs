//! Solves Laplace's equation on a square plate with one hot edge. Each rank owns a band of rows, and
//! trades its outer ones with its neighbours at every step. The result must equal a serial run's, bit
//! for bit.
//!
//!     cargo build --release --example jacobi
//!     ofi-mtl run -n 4 -- target/release/examples/jacobi

use std::ops::Range;

use ofi_mtl::{Channel, Endpoint, op};

/// The plate's side, without its fixed border.
const SIDE: usize = 30;
const TOLERANCE: f64 = 0.2;
const HALO: i32 = 0;

type Row = [f64; SIDE + 2];

/// Those rows of the cold plate, with one more on each side.
fn start(rows: &Range<usize>) -> Vec<Row> {
    (rows.start..rows.end + 2).map(|row| [if row == 0 { 100.0 } else { 0.0 }; SIDE + 2]).collect()
}

/// Replaces each inner point by the mean of its neighbours, and gives the largest change.
fn relax(band: &mut [Row]) -> f64 {
    let (old, mut change) = (band.to_vec(), 0.0f64);
    for y in 1..band.len() - 1 {
        for x in 1..=SIDE {
            band[y][x] = (old[y - 1][x] + old[y + 1][x] + old[y][x - 1] + old[y][x + 1]) / 4.0;
            change = change.max((band[y][x] - old[y][x]).abs());
        }
    }
    change
}

fn exchange_halos(world: &Channel, band: &mut [Row]) -> ofi_mtl::Result<()> {
    let [above, own @ .., below] = band else { unreachable!("a band has two halos") };
    let rank = world.rank();
    world.scope(|s| {
        if rank > 0 {
            s.recv(rank - 1, HALO, above)?;
            s.send(rank - 1, HALO, &own[0])?;
        }
        if rank + 1 < world.size() {
            s.recv(rank + 1, HALO, below)?;
            s.send(rank + 1, HALO, &own[own.len() - 1])?;
        }
        Ok(())
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let endpoint = Endpoint::join()?;
    let world = endpoint.world();
    let (rank, size) = (world.rank(), world.size());
    if size > SIDE {
        return Err(format!("the plate has {SIDE} rows; start at most that many ranks").into());
    }

    let rows = SIDE * rank / size..SIDE * (rank + 1) / size;
    let (mut band, mut steps, mut change) = (start(&rows), 0, [f64::INFINITY]);
    while change[0] > TOLERANCE {
        exchange_halos(&world, &mut band)?;
        change = [relax(&mut band)];
        world.all_reduce(&mut change, op::max)?;
        steps += 1;
    }

    let mut serial = start(&(0..SIDE));
    while relax(&mut serial) > TOLERANCE {}
    if band[1..=rows.len()] != serial[rows.start + 1..=rows.end] {
        return Err(format!("rows {rows:?} differ from the serial result").into());
    }
    world.barrier()?;
    if rank == 0 {
        println!("{size} ranks converged in {steps} steps, to the serial result");
    }
    Ok(endpoint.close()?)
}
