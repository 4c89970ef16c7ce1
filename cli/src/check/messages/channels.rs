//! The channels that carry the traffic.

use std::ops::Index;

use ofi_mtl::{Channel, Result};

use super::plan::CONTEXTS;

/// The channel whose ranks run the other way.
const REVERSED: usize = CONTEXTS - 1;

pub(super) struct Channels([Channel; CONTEXTS]);

impl Channels {
    pub(super) fn new(world: Channel) -> Result<Self> {
        let reversed = world.split(0, world.size() - 1 - world.rank())?;
        Ok(Self([world.clone(), world.duplicate()?, world.duplicate()?, reversed]))
    }

    pub(super) fn world(&self) -> &Channel {
        &self.0[0]
    }

    /// The number that a rank of the world has in a channel.
    pub(super) fn rank_in(&self, context: usize, rank: usize) -> usize {
        if context == REVERSED { self.world().size() - 1 - rank } else { rank }
    }
}

impl Index<usize> for Channels {
    type Output = Channel;

    fn index(&self, context: usize) -> &Channel {
        &self.0[context]
    }
}
