//! Heat spreads along a rod that is cut among the ranks. After each step a rank puts its two end cells
//! into its neighbours' windows, and a fence makes them visible. The result is checked against one
//! rank's doing all the work.
//!
//!     cargo build --release --example halo_fence
//!     ofi-mtl run -n 4 -- target/release/examples/halo_fence

use ofi_mtl::Endpoint;

const CELLS_PER_RANK: usize = 50;
const STEPS: usize = 200;
const CELL_BYTES: usize = size_of::<f64>();

fn initial(cell: usize) -> f64 {
    (cell * cell % 17) as f64
}

/// One step, given the cells beyond the two ends.
fn diffuse(cells: &[f64], [left, right]: [f64; 2]) -> Vec<f64> {
    let padded = [&[left], cells, &[right]].concat();
    padded.windows(3).map(|three| three[1] + 0.25 * (three[0] - 2.0 * three[1] + three[2])).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let endpoint = Endpoint::join()?;
    let world = endpoint.world();
    let (rank, size) = (world.rank(), world.size());
    let mine = rank * CELLS_PER_RANK..(rank + 1) * CELLS_PER_RANK;
    let mut cells: Vec<f64> = mine.clone().map(initial).collect();

    // A neighbour may be a step ahead, so even and odd steps each have a pair of halo cells. Those
    // beyond the rod's ends are never written, and stay zero.
    let mut window = world.window(4 * CELL_BYTES)?;
    let mut fences = window.fences()?;
    for step in 0..STEPS {
        let pair = step % 2 * 2 * CELL_BYTES;
        fences.epoch(|epoch| {
            if rank > 0 {
                epoch.put(rank - 1, pair + CELL_BYTES, &cells[..1])?;
            }
            if rank + 1 < size {
                epoch.put(rank + 1, pair, &cells[CELLS_PER_RANK - 1..])?;
            }
            Ok(())
        })?;
        let mut halo = [0.0; 2];
        fences.read(pair, &mut halo)?;
        cells = diffuse(&cells, halo);
    }
    window.free()?;

    let whole: Vec<f64> = (0..size * CELLS_PER_RANK).map(initial).collect();
    let serial = (0..STEPS).fold(whole, |rod, _| diffuse(&rod, [0.0; 2]));
    if cells != serial[mine] {
        return Err(format!("the cells of rank {rank} differ from the serial result").into());
    }
    world.barrier()?;
    if rank == 0 {
        println!("{STEPS} steps on {size} ranks match the serial result");
    }
    Ok(endpoint.close()?)
}
