//! The work that the two ranks do. Each method runs `n` iterations with messages of `bytes`.

use std::ops::Range;

use ofi_mtl::Channel;

use super::payload::{Pages, WORD, check, expect, stamp};
use crate::Failure;

/// How many receives or messages wait in the deep figures.
pub(super) const DEPTH: usize = 4096;
/// The longest message of a figure, and the most bytes that a stream has in flight.
pub(super) const MOST_BYTES: usize = 4 << 20;
const MOST_IN_FLIGHT: usize = 64;
const CACHE_LINE: usize = 64;

const BOUNCE_TAG: i32 = 1;
const STREAM_TAG: i32 = 2;
const HANDSHAKE_TAG: i32 = DEPTH as i32;

/// How many messages of a stream are in flight at once.
pub(super) fn in_flight(bytes: usize) -> usize {
    (MOST_BYTES / bytes).clamp(1, MOST_IN_FLIGHT)
}

/// One of the two ranks, with its buffers.
pub(super) struct Pair {
    pub(super) world: Channel,
    pub(super) rank: usize,
    pub(super) peer: usize,
    pub(super) outgoing: Pages,
    pub(super) incoming: Pages,
    words: Vec<[u64; 1]>,
}

impl Pair {
    pub(super) fn new(world: Channel, longest_message: usize) -> Result<Self, Failure> {
        if world.size() != 2 {
            let size = world.size();
            return Err(format!(
                "bench needs exactly 2 ranks, and this job has {size}; use `ofi-mtl run -n 2 -- ofi-mtl bench`"
            )
            .into());
        }
        let (rank, room) = (world.rank(), longest_message.max(MOST_BYTES));
        let (outgoing, incoming) = (Pages::new(room, 1)?, Pages::new(room, 2)?);
        Ok(Self { world, rank, peer: 1 - rank, outgoing, incoming, words: vec![[0]; DEPTH] })
    }

    /// Round trips, of which only each message's first word is written and read.
    pub(super) fn ping_pong(&mut self, n: u64, bytes: usize) -> Result<(), Failure> {
        self.bounce(0..n, bytes, bytes, Channel::send, Some(self.peer))
    }

    /// Round trips in which every cache line is written and read, as an application would.
    pub(super) fn touched(&mut self, n: u64, bytes: usize) -> Result<(), Failure> {
        self.bounce(0..n, bytes, CACHE_LINE, Channel::send, Some(self.peer))
    }

    /// The round trip of [`touched`](Self::touched) that has this number.
    pub(super) fn touched_trip(&mut self, trip: u64, bytes: usize) -> Result<(), Failure> {
        self.bounce(trip..trip + 1, bytes, CACHE_LINE, Channel::send, Some(self.peer))
    }

    pub(super) fn synchronous(&mut self, n: u64, bytes: usize) -> Result<(), Failure> {
        self.bounce(0..n, bytes, bytes, Channel::ssend, Some(self.peer))
    }

    pub(super) fn any_source(&mut self, n: u64, bytes: usize) -> Result<(), Failure> {
        self.bounce(0..n, bytes, bytes, Channel::send, None)
    }

    fn bounce(
        &mut self,
        trips: Range<u64>,
        bytes: usize,
        stride: usize,
        send: impl Fn(&Channel, usize, i32, &[u8]) -> ofi_mtl::Result<()>,
        source: Option<usize>,
    ) -> Result<(), Failure> {
        let (outgoing, incoming) = (&mut self.outgoing[..bytes], &mut self.incoming[..bytes]);
        for turn in 2 * trips.start..2 * trips.end {
            if turn % 2 == self.rank as u64 {
                stamp(outgoing, stride, turn);
                send(&self.world, self.peer, BOUNCE_TAG, outgoing)?;
            } else {
                self.world.recv(source, BOUNCE_TAG, incoming)?;
                check(incoming, stride, turn)?;
            }
        }
        Ok(())
    }

    /// Rank 0 sends bursts of non-blocking messages, and rank 1 acknowledges each burst.
    pub(super) fn stream(&mut self, n: u64, bytes: usize) -> Result<(), Failure> {
        let (peer, burst) = (self.peer, in_flight(bytes));
        let places = (0..burst).map(|k| k * bytes);
        for first in 0..n {
            if self.rank == 0 {
                let messages = self.outgoing.chunks_mut(bytes).take(burst);
                self.world.scope(|scope| {
                    for (message, number) in messages.zip(first..) {
                        stamp(message, bytes, number);
                        scope.send(peer, STREAM_TAG, message)?;
                    }
                    Ok(())
                })?;
            } else {
                let mut buffers = self.incoming.chunks_mut(bytes).take(burst);
                self.world.scope(|scope| {
                    buffers.try_for_each(|buffer| scope.recv(peer, STREAM_TAG, buffer).map(drop))
                })?;
                for (at, number) in places.clone().zip(first..) {
                    check(&self.incoming[at..at + bytes.min(WORD)], WORD, number)?;
                }
            }
            handshake(&self.world, 1)?;
        }
        Ok(())
    }

    /// Rank 1 posts `DEPTH` receives of a word each, which rank 0 matches last first.
    pub(super) fn deep_posted(&mut self, n: u64, _bytes: usize) -> Result<(), Failure> {
        let (world, peer) = (&self.world, self.peer);
        for _ in 0..n {
            if self.rank == 0 {
                handshake(world, 1)?;
                for tag in (0..DEPTH as i32).rev() {
                    world.send(peer, tag, &[tag as u64])?;
                }
            } else {
                world.scope(|scope| {
                    for (word, tag) in self.words.iter_mut().zip(0..) {
                        scope.recv(peer, tag, word)?;
                    }
                    handshake(world, 1)
                })?;
                self.words.iter().zip(0..).try_for_each(|(&[word], tag)| expect(word, tag))?;
            }
        }
        Ok(())
    }

    /// `DEPTH` words from rank 0 arrive unexpected, and rank 1 receives them last first.
    pub(super) fn deep_unexpected(&mut self, n: u64, _bytes: usize) -> Result<(), Failure> {
        let (world, peer) = (&self.world, self.peer);
        for _ in 0..n {
            if self.rank == 0 {
                world.scope(|scope| {
                    for (word, tag) in self.words.iter_mut().zip(0..) {
                        *word = [tag as u64];
                        scope.send(peer, tag, word)?;
                    }
                    handshake(world, 0)
                })?;
            } else {
                handshake(world, 0)?;
                let mut word = [0];
                for tag in (0..DEPTH as i32).rev() {
                    world.recv(peer, tag, &mut word)?;
                    expect(word[0], tag as u64)?;
                }
            }
            handshake(world, 1)?;
        }
        Ok(())
    }
}

/// One empty message from rank `from` to the other.
fn handshake(world: &Channel, from: usize) -> ofi_mtl::Result<()> {
    if world.rank() == from {
        world.send::<u8>(1 - from, HANDSHAKE_TAG, &[])
    } else {
        world.recv::<u8>(from, HANDSHAKE_TAG, &mut []).map(drop)
    }
}
