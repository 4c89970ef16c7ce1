//! All that lies outside the engines: the clock, the hosts, and the state of the cables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use tag_layout::Layout;

use super::memory::Loan;
use super::network::{Port, PortId};
use super::scenario::{MS, Scenario, Time, one_in};

/// How often each rare path was taken.
pub(super) type Tally = BTreeMap<&'static str, u64>;

#[derive(Default)]
pub(super) struct Host {
    pub(super) address: Vec<u8>,
    /// By rail, the endpoint that was opened last.
    pub(super) ports: Vec<PortId>,
    /// The ranks that it has had a route to, or that have had one to it.
    pub(super) neighbours: BTreeSet<usize>,
    /// Its last notice, with a version and the time at which watchers have it.
    pub(super) notice: (u64, Time, Vec<u8>),
    pub(super) gone_at: Option<Time>,
    pub(super) left_cleanly: bool,
}

pub(super) struct Cut {
    pub(super) rail: usize,
    pub(super) pair: Option<[usize; 2]>,
    pub(super) during: std::ops::Range<Time>,
}

/// What a rail does with a message, with no sign from the watch.
#[derive(Clone, Copy)]
pub(super) enum Lie {
    DropsAndSucceeds,
    DeliversAndFails,
    DropsAndFails,
}

pub(super) struct World {
    pub(super) scenario: Scenario,
    pub(super) layout: Layout,
    pub(super) rng: Rng,
    clock: Arc<AtomicU64>,
    pub(super) hosts: Vec<Host>,
    pub(super) ports: Vec<Port>,
    pub(super) cuts: Vec<Cut>,
    /// For staged tests: the rank whose send queue is full, and the ranks' rails that always lie.
    pub(super) congested: Option<usize>,
    pub(super) liars: Vec<(usize, usize, Lie)>,
    pub(super) loans: Vec<Loan>,
    pub(super) tally: Tally,
    pub(super) tracing: bool,
    serial: u64,
}

/// The traits that the engine uses are `Send`. One thread runs it all.
#[derive(Clone)]
pub(super) struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub(super) fn new(scenario: Scenario, rng: Rng, clock: Arc<AtomicU64>, tracing: bool) -> Self {
        Self(Arc::new(Mutex::new(World {
            layout: scenario.matcher().layout,
            hosts: (0..scenario.ranks).map(|_| Host::default()).collect(),
            scenario,
            rng,
            clock,
            ports: Vec::new(),
            cuts: Vec::new(),
            congested: None,
            liars: Vec::new(),
            loans: Vec::new(),
            tally: Tally::new(),
            tracing,
            serial: 0,
        })))
    }

    /// Engines are still dropped after a check has failed.
    pub(super) fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `trace!(world, "format", args)` prints when a single seed is run.
macro_rules! trace {
    ($world:expr, $($text:tt)*) => {
        if $world.tracing {
            eprintln!("{:>10.3} ms  {}", $world.now() as f64 / 1e3, format_args!($($text)*));
        }
    };
}
pub(super) use trace;

impl World {
    pub(super) fn now(&self) -> Time {
        self.clock.load(Relaxed)
    }

    pub(super) fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn count(&mut self, path: &'static str, times: u64) {
        if times > 0 {
            *self.tally.entry(path).or_default() += times;
        }
    }

    /// Whether a fault with these chances strikes. None does after the storm.
    pub(super) fn strikes(&mut self, chances: u32) -> bool {
        self.now() < self.scenario.storm && one_in(&mut self.rng, chances)
    }

    /// When something that begins now is over.
    pub(super) fn soon(&mut self) -> Time {
        let longest = match self.strikes(self.scenario.weather.slow) {
            true => (self.scenario.storm / 2).min(400 * MS),
            false => self.scenario.latency,
        };
        self.now() + self.rng.u64(..=longest)
    }

    /// The cut that lies between two ranks on a rail now.
    pub(super) fn cut(&self, a: usize, b: usize, rail: usize) -> Option<&Cut> {
        let between = |pair| pair == [a, b] || pair == [b, a];
        self.cuts.iter().find(|cut| {
            cut.rail == rail && a != b && cut.pair.is_none_or(between) && cut.during.contains(&self.now())
        })
    }
}
