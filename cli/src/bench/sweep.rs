//! Latency percentiles and bandwidth, size by size.

use std::fmt;
use std::time::Instant;

use serde_json::{Value, json};

use super::figures::{Unit, repeat};
use super::pair::Pair;
use super::timing::timed;
use crate::Failure;
use crate::size::Size;

const LARGEST: usize = 1 << 30;
const SECONDS_PER_SIZE: f64 = 0.1;
const FEWEST_SAMPLES: usize = 5;
const MOST_SAMPLES: usize = 100_000;

pub(super) const HEADING: &str =
    "      size     min us     p50 us     p90 us     p99 us     max us  samples      GB/s";

/// The results for one size. Times are half round trips, in microseconds.
pub(super) struct Point {
    pub(super) bytes: usize,
    min: f64,
    pub(super) p50: f64,
    pub(super) p90: f64,
    pub(super) p99: f64,
    max: f64,
    samples: usize,
    /// In GB/s.
    pub(super) bandwidth: f64,
}

pub(super) fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    bytes.filter(|bytes| (1..=LARGEST as u64).contains(bytes)).map(|bytes| bytes as usize).ok_or_else(|| {
        format!(
            "give a size from 1 B to {}, such as 4096, 64k or 1.5MiB (all units are binary)",
            Size(LARGEST)
        )
    })
}

/// Both ends, and the doublings of `min` between them.
pub(super) fn sizes(min: usize, max: usize) -> Vec<usize> {
    std::iter::successors(Some(min), |&size| (size < max).then(|| max.min(2 * size))).collect()
}

pub(super) fn measure(pair: &mut Pair, bytes: usize) -> Result<Point, Failure> {
    let mut times = one_way_times(pair, bytes)?;
    times.sort_by(f64::total_cmp);
    let [min, p50, p90, p99, max] = [0, 50, 90, 99, 100].map(|percent| percentile(&times, percent));
    let bandwidth = Unit::Bandwidth.value(repeat(pair, bytes, Pair::stream)?, bytes);
    Ok(Point { bytes, min, p50, p90, p99, max, samples: times.len(), bandwidth })
}

/// Each includes half a reading of the clock.
fn one_way_times(pair: &mut Pair, bytes: usize) -> Result<Vec<f64>, Failure> {
    // This pays for connections and page faults.
    pair.touched(1, bytes)?;
    let (mut times, mut seconds) = (Vec::new(), 0.0);
    while times.len() < FEWEST_SAMPLES || (seconds < SECONDS_PER_SIZE && times.len() < MOST_SAMPLES) {
        // The batches grow, and are filled first so that no page is touched between two readings.
        let first = times.len();
        times.resize(FEWEST_SAMPLES.max(2 * first), f64::NAN);
        seconds += timed(pair, |pair| {
            let mut before = Instant::now();
            for (time, trip) in times[first..].iter_mut().zip(first as u64..) {
                pair.touched_trip(trip, bytes)?;
                let now = Instant::now();
                *time = Unit::HalfTrip.value((now - before).as_secs_f64(), bytes);
                before = now;
            }
            Ok(())
        })?;
    }
    Ok(times)
}

/// The least of `sorted` that this share of them do not exceed.
fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)]
}

impl Point {
    pub(super) fn to_json(&self) -> Value {
        let Self { bytes, min, p50, p90, p99, max, samples, bandwidth } = self;
        let latency = json!({"min": min, "p50": p50, "p90": p90, "p99": p99, "max": max});
        json!({"bytes": bytes, "latency_us": latency, "samples": samples, "bandwidth_gb_per_s": bandwidth})
    }
}

/// A line under [`HEADING`].
impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>10}", Size(self.bytes))?;
        for time in [self.min, self.p50, self.p90, self.p99, self.max] {
            write!(f, " {time:>10.3}")?;
        }
        write!(f, " {:>8} {:>9.3}", self.samples, self.bandwidth)
    }
}

#[test]
fn a_percentile_is_a_sample_by_nearest_rank() {
    let samples: Vec<_> = (1..=200).map(f64::from).collect();
    assert_eq!([0, 50, 99, 100].map(|percent| percentile(&samples, percent)), [1.0, 100.0, 198.0, 200.0]);
    assert_eq!([50, 90].map(|percent| percentile(&samples[..5], percent)), [3.0, 5.0]);
}
