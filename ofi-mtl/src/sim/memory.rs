//! Users' buffers. Each has guard bytes, and is poisoned and kept once it has gone back to its user.

use super::world::Shared;
use crate::buffer::{Block, Sink, Source};

const GUARD: usize = 16;
const GUARD_BYTE: u8 = 0xa5;
/// What a receive's buffer holds at first.
pub(super) const BLANK: u8 = 0xbb;
const POISON: u8 = 0xdd;

pub(super) struct Loan {
    block: Block,
    returned: bool,
}

impl Loan {
    fn inside(&self) -> Sink {
        self.block.sink().part(GUARD, self.block.sink().len() - 2 * GUARD)
    }

    pub(super) fn check(&self) {
        let whole = self.block.source();
        let (front, rest) = whole.bytes().split_at(GUARD);
        let (inside, back) = rest.split_at(rest.len() - GUARD);
        assert!(front == [GUARD_BYTE; GUARD] && back == front, "a write went outside a buffer");
        let untouched = inside.iter().fold(true, |all, &byte| all & (byte == POISON));
        assert!(untouched || !self.returned, "a buffer was written after it went back to its user");
    }
}

/// A buffer that is lent to a rank's engine. Dropping it takes it back.
pub(super) struct Buffer {
    world: Shared,
    rank: usize,
    loan: usize,
    pub(super) source: Source,
    pub(super) sink: Sink,
}

impl Buffer {
    pub(super) fn holding(world: &Shared, rank: usize, bytes: &[u8]) -> Self {
        let block = Block::new([&[GUARD_BYTE; GUARD], bytes, &[GUARD_BYTE; GUARD]].concat());
        let (source, loan) = (block.source().part(GUARD, bytes.len()), Loan { block, returned: false });
        let (sink, loans) = (loan.inside(), &mut world.lock().loans);
        loans.push(loan);
        Self { world: world.clone(), rank, loan: loans.len() - 1, source, sink }
    }

    pub(super) fn blank(world: &Shared, rank: usize, len: usize) -> Self {
        Self::holding(world, rank, &vec![BLANK; len])
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let mut world = self.world.lock();
        let holder = world.holder_of(self.rank, self.source);
        assert!(
            holder.is_none(),
            "rank {} got a buffer back that its provider holds for {holder:?}",
            self.rank
        );
        self.sink.fill(&vec![POISON; self.sink.len()]);
        world.loans[self.loan].returned = true;
    }
}
