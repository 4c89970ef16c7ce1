//! The path between each pair of ranks, folded so that a large job takes few lines.

use std::io::{self, Write};

use ofi_mtl::{Channel, Path, Result};
use serde_json::{Value, json};

const ROW_TAG: i32 = 0;
const SETUP_TAG: i32 = 1;

/// Ranks that have the same set-up, and reach every other rank in the same way.
pub(super) struct Group {
    ranks: Vec<usize>,
    setup: String,
    /// For each rank of the job, 1 if it is reached through shared memory.
    row: Vec<u8>,
}

/// Every rank calls this, and rank 0 gets the groups.
pub(super) fn gather(world: &Channel, setup: &str) -> Result<Option<Vec<Group>>> {
    let is_near = |rank| Ok(u8::from(world.path(rank)? == Path::SharedMemory));
    let mut row = (0..world.size()).map(is_near).collect::<Result<Vec<_>>>()?;
    // A rank counts itself among its neighbours, if it has any, so that their rows are equal.
    row[world.rank()] = u8::from(row.contains(&1));
    // No rank may close while another is still looking for it.
    world.barrier()?;
    if world.rank() != 0 {
        world.send(0, ROW_TAG, &row)?;
        return world.send(0, SETUP_TAG, setup.as_bytes()).map(|()| None);
    }
    let mut groups = vec![Group { ranks: vec![0], setup: setup.into(), row }];
    for rank in 1..world.size() {
        let row = world.recv_vec(rank, ROW_TAG)?.0;
        let setup = String::from_utf8_lossy(&world.recv_vec(rank, SETUP_TAG)?.0).into_owned();
        match groups.iter_mut().find(|group| group.row == row && group.setup == setup) {
            Some(group) => group.ranks.push(rank),
            None => groups.push(Group { ranks: vec![rank], setup, row }),
        }
    }
    Ok(Some(groups))
}

impl Group {
    /// The ranks reached through shared memory, and those reached over the fabric.
    fn reached(&self) -> (Vec<usize>, Vec<usize>) {
        (0..self.row.len()).filter(|&rank| self.ranks != [rank]).partition(|&rank| self.row[rank] == 1)
    }

    /// The set-up is shown if it is not the `usual` one.
    pub(super) fn write(&self, out: &mut impl Write, usual: &str) -> io::Result<()> {
        let (from, (near, far)) = (ranges(&self.ranks), self.reached());
        for (ranks, path) in [(near, Path::SharedMemory), (far, Path::Fabric)] {
            if !ranks.is_empty() {
                writeln!(out, "  from {from} to {}: {path}", ranges(&ranks))?;
            }
        }
        if self.setup != usual {
            writeln!(out, "    using {}", self.setup)?;
        }
        Ok(())
    }

    pub(super) fn to_json(&self) -> Value {
        let (near, far) = self.reached();
        json!({"from": self.ranks, "setup": self.setup, "shared_memory": near, "fabric": far})
    }
}

/// Ascending ranks as in `0-3,8`.
fn ranges(ranks: &[usize]) -> String {
    let describe = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    ranks.chunk_by(|&a, &b| a + 1 == b).map(describe).collect::<Vec<_>>().join(",")
}
