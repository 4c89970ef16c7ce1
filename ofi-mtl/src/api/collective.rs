//! Collectives in their plain logarithmic forms, for any number of ranks.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::channel::Channel;
use super::mode::Mode;
use super::round::{Call, Round};
use crate::{Error, ErrorKind, Result};

impl<M: Mode> Channel<M> {
    /// Returns once every member has called it. See [Collectives](Self#collectives).
    pub fn barrier(&self) -> Result<()> {
        Round::begin(self, Call::Barrier, 0, 0)?.result()
    }

    /// Copies `root`'s `data` into every other member's. See [Collectives](Self#collectives).
    pub fn broadcast<T: Pod>(&self, root: usize, data: &mut [T]) -> Result<()> {
        let mut round = Round::begin(self, Call::Broadcast, root, size_of_val(data))?;
        if root >= self.size() {
            let text = format!("the root {root} is no rank of this channel; pass one below {}", self.size());
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        round.broadcast(root, cast_slice_mut(data));
        round.result()
    }

    /// Gives every member's `mine`, joined in rank order. See [Collectives](Self#collectives).
    pub fn all_gather<T: Pod>(&self, mine: &[T]) -> Result<Vec<T>> {
        let mut round = Round::begin(self, Call::AllGather, 0, size_of_val(mine))?;
        let all = round.all_gather(mine);
        round.result().map(|()| all)
    }

    /// Replaces each element of `values` by the combination of that element on all members. See
    /// [Collectives](Self#collectives).
    ///
    /// `combine` is a closure, or a function from [`op`](crate::op). It must be associative, and need
    /// not be commutative: operands come in rank order. Every member gets the same bits.
    ///
    /// ```
    /// # let endpoint = ofi_mtl::Endpoint::join()?;
    /// # let world = endpoint.world();
    /// let mut totals = [1.0f64, 2.5];
    /// world.all_reduce(&mut totals, ofi_mtl::op::sum)?;
    /// assert_eq!(totals[0], world.size() as f64);
    /// world.all_reduce(&mut totals, |a, b| a.hypot(b))?;
    /// # Ok::<(), ofi_mtl::Error>(())
    /// ```
    pub fn all_reduce<T: Pod>(&self, values: &mut [T], combine: impl FnMut(T, T) -> T) -> Result<()> {
        let mut round = Round::begin(self, Call::AllReduce, 0, size_of_val(values))?;
        round.all_reduce(values, combine);
        round.result()
    }
}

impl<M: Mode> Round<'_, M> {
    /// A binomial tree.
    fn broadcast(&mut self, root: usize, data: &mut [u8]) {
        let size = self.size();
        let place = (self.rank() + size - root) % size;
        for distance in self.distances() {
            if data.is_empty() {
                break;
            } else if place < distance && place + distance < size {
                self.exchange(Some(((root + place + distance) % size, data)), None);
            } else if (distance..2 * distance).contains(&place) {
                self.exchange(None, Some(((root + place - distance) % size, data)));
            }
        }
    }

    /// Bruck's algorithm: each step doubles the run of blocks, from this rank's on, that it holds.
    pub(super) fn all_gather<T: Pod>(&mut self, mine: &[T]) -> Vec<T> {
        let (rank, size, block) = (self.rank(), self.size(), size_of_val(mine));
        let mut all = mine.repeat(size);
        for distance in self.distances().filter(|_| block > 0) {
            let len = distance.min(size - distance) * block;
            let (held, rest) = cast_slice_mut(&mut all).split_at_mut(distance * block);
            let (to, from) = ((rank + size - distance) % size, (rank + distance) % size);
            self.exchange(Some((to, &held[..len])), Some((from, &mut rest[..len])));
        }
        all.rotate_right(rank * mine.len());
        all
    }

    /// Recursive doubling. To leave a power of two, the first even ranks let the next stand in for them.
    pub(super) fn all_reduce<T: Pod>(&mut self, values: &mut [T], mut combine: impl FnMut(T, T) -> T) {
        let (rank, players) = (self.rank(), 1 << self.size().ilog2());
        let pairs = self.size() - players;
        let is_paired = rank < 2 * pairs;
        if size_of_val(values) == 0 {
            return;
        }
        if is_paired && rank % 2 == 0 {
            self.exchange(Some((rank + 1, cast_slice(values))), None);
            return self.exchange(None, Some((rank + 1, cast_slice_mut(values))));
        }
        let mut theirs = vec![T::zeroed(); values.len()];
        let mut fold = |round: &mut Self, peer: usize, replies: bool| {
            round.exchange(
                replies.then(|| (peer, cast_slice(values))),
                Some((peer, cast_slice_mut(&mut theirs))),
            );
            for (mine, &other) in values.iter_mut().zip(&theirs).filter(|_| round.is_sound()) {
                *mine = if peer < rank { combine(other, *mine) } else { combine(*mine, other) };
            }
        };
        if is_paired {
            fold(self, rank - 1, false);
        }
        let place = if is_paired { rank / 2 } else { rank - pairs };
        for distance in self.distances().filter(|&distance| distance < players) {
            let other = place ^ distance;
            fold(self, if other < pairs { 2 * other + 1 } else { other + pairs }, true);
        }
        if is_paired {
            self.exchange(Some((rank - 1, cast_slice(values))), None);
        }
    }
}
