//! Both ends of a transfer in one thread. Neither waits for the other, so the work is the same in every run.

use ofi_mtl::{Channel, Config, Endpoint, PeerName, Place};

use crate::{Result, expect};

const BURST: usize = 64;
const DEPTH: usize = 4096;
const TAG: i32 = DEPTH as i32;

/// Every message is one word.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Workload {
    /// Blocking sends and receives, in turn
    PingPong,
    /// Bursts of 64 non-blocking sends and receives
    Burst,
    /// A synchronous send to a posted receive
    Synchronous,
    /// 4,096 posted receives, matched last first
    DeepPosted,
    /// 4,096 unexpected messages, received last first
    DeepUnexpected,
}

struct Ends {
    endpoints: [Endpoint; 2],
    /// Rank 0's channel.
    near: Channel,
    /// Rank 1's channel.
    far: Channel,
    /// Word `i` holds `i`.
    numbers: Vec<[u64; 1]>,
    landing: Vec<[u64; 1]>,
}

pub(crate) fn main(workload: Workload, messages: usize) -> Result {
    let (step, per_step): (fn(&mut Ends) -> Result, _) = match workload {
        Workload::PingPong => (Ends::ping_pong, 2),
        Workload::Burst => (|ends| ends.posted(BURST, |_| TAG, 0..BURST), BURST),
        Workload::Synchronous => (Ends::synchronous, 1),
        Workload::DeepPosted => (|ends| ends.posted(DEPTH, |at| at as i32, (0..DEPTH).rev()), DEPTH),
        Workload::DeepUnexpected => (Ends::deep_unexpected, DEPTH),
    };
    if !messages.is_multiple_of(per_step) {
        return Err(format!("this workload takes a multiple of {per_step} messages").into());
    }
    let mut ends = Ends::open()?;
    let outcome = repeat(&mut ends, step, messages / per_step);
    // A clean close waits for the other end, which has no thread of its own.
    std::mem::forget(ends);
    outcome
}

/// `benches/instructions` counts inside the function of this name.
#[inline(never)]
fn repeat(ends: &mut Ends, step: fn(&mut Ends) -> Result, times: usize) -> Result {
    (0..times).try_for_each(|_| step(ends))
}

impl Ends {
    fn open() -> Result<Self> {
        let config = Config::from_env()?;
        let open = |rank| Endpoint::open(&config, Place::new(PeerName { job: 0, rank }, 2).ranks_on_host(2));
        let endpoints = [open(0)?, open(1)?];
        for (rank, endpoint) in endpoints.iter().enumerate() {
            endpoint.add_peer(&endpoints[1 - rank].address())?;
        }
        let (near, far) = (endpoints[0].world(), endpoints[1].world());
        let numbers = (0..DEPTH as u64).map(|number| [number]).collect();
        let mut ends = Self { endpoints, near, far, numbers, landing: vec![[0]; DEPTH] };
        // Connecting takes both ends, which a blocking call would not allow.
        ends.synchronous()?;
        Ok(ends)
    }

    fn ping_pong(&mut self) -> Result {
        let mut word = [0];
        for (from, to, number) in [(&self.near, &self.far, 1), (&self.far, &self.near, 2)] {
            from.send(to.rank(), TAG, &[number])?;
            to.recv(from.rank(), TAG, &mut word)?;
            expect(word[0], number)?;
        }
        Ok(())
    }

    fn synchronous(&mut self) -> Result {
        let mut word = [0];
        self.far.scope(|far| {
            far.recv(0, TAG, &mut word)?;
            self.near.scope(|near| {
                let send = near.ssend(1, TAG, &self.numbers[1])?;
                loop {
                    self.endpoints[1].progress();
                    if let Some(result) = near.test(send) {
                        return result;
                    }
                }
            })
        })?;
        expect(word[0], 1)
    }

    /// Posts `count` receives, and then sends to them in the given order.
    fn posted(
        &mut self,
        count: usize,
        tag: impl Fn(usize) -> i32,
        order: impl Iterator<Item = usize> + Clone,
    ) -> Result {
        let landing = &mut self.landing[..count];
        let last = order.clone().last();
        self.far.scope(|far| {
            let mut awaited = None;
            for (at, word) in landing.iter_mut().enumerate() {
                *word = [u64::MAX];
                let ticket = far.recv(0, tag(at), word)?;
                awaited = awaited.or((Some(at) == last).then_some(ticket));
            }
            self.near.scope(|near| {
                order.clone().try_for_each(|at| near.send(1, tag(at), &self.numbers[at]).map(drop))?;
                while awaited.is_some_and(|ticket| far.test(ticket).is_none()) {
                    self.endpoints[0].progress();
                }
                Ok(())
            })
        })?;
        landing.iter().zip(0..).try_for_each(|(&[word], number)| expect(word, number))
    }

    fn deep_unexpected(&mut self) -> Result {
        self.near.scope(|near| {
            for (number, tag) in self.numbers.iter().zip(0..) {
                near.send(1, tag, number)?;
            }
            while self.far.try_probe(0, DEPTH as i32 - 1)?.is_none() {
                self.endpoints[0].progress();
            }
            Ok(())
        })?;
        let mut word = [0];
        (0..DEPTH as i32).rev().try_for_each(|tag| {
            self.far.recv(0, tag, &mut word)?;
            expect(word[0], tag as u64)
        })
    }
}
