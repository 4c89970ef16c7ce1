//! Chooses a core for each rank.

use std::collections::HashSet;

use rustix::thread::{CpuSet, sched_getaffinity};

/// A different allowed processor for each rank, or nothing if there are too few.
pub(super) fn choose(ranks: usize) -> Vec<usize> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let processors = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    spread(processors, ranks, |cpu| {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            .ok()
    })
}

/// Two threads of one core share its units, so every core gets a rank before any gets a second.
fn spread(
    processors: impl Iterator<Item = usize>,
    ranks: usize,
    core_of: impl Fn(usize) -> Option<String>,
) -> Vec<usize> {
    let mut seen = HashSet::new();
    let (mut chosen, siblings): (Vec<_>, Vec<_>) =
        processors.partition(|&cpu| core_of(cpu).is_none_or(|core| seen.insert(core)));
    chosen.extend(siblings);
    chosen.truncate(if chosen.len() < ranks { 0 } else { ranks });
    chosen
}

#[test]
fn ranks_take_whole_cores_first_and_none_when_there_are_too_few() {
    let core_of = |cpu: usize| Some((cpu / 2).to_string());
    assert_eq!(spread(2..6, 3, core_of), [2, 4, 3]);
    assert_eq!(spread(2..6, 5, core_of), [0; 0]);
}
