//! A round of one-sided traffic: a new window, and each kind of epoch on it.
//!
//! A rank's part holds three counters and then a block of random length, which may be empty.

use ofi_mtl::window::{Lock, Operation};
use ofi_mtl::{Channel, Window};

use super::Round;
use super::payload::{BLANK, compare, contents};
use super::tally::Count;
use crate::Failure;

/// Summed by accumulates, drawn from by fetches, and read and written back under exclusive locks.
const SUM: usize = 0;
const TURN: usize = 8;
const GUARDED: usize = 16;
const BLOCK: usize = 24;

pub(super) fn round(world: &Channel, round: &mut Round<'_>) -> Result<(), Failure> {
    let size = world.size();
    let lengths: Vec<usize> = (0..size)
        .map(|_| {
            let bits = round.common.u32(0..=19);
            round.common.usize(..1 << bits)
        })
        .collect();
    let mut window = world.window(BLOCK + lengths[world.rank()])?;
    by_fence(&mut window, round)?;
    by_post(&window, round)?;
    by_lock(world, &window, round)?;
    window.free()?;
    round.watchdog.moved();
    Ok(())
}

/// A random ring: the rank that this one reaches, and the rank that reaches it.
fn ring(window: &Window, round: &mut Round<'_>) -> (usize, usize) {
    let (rank, size) = (window.rank(), window.size());
    let step = round.common.usize(..size);
    ((rank + step) % size, (rank + size - step) % size)
}

/// What the block of `rank` holds after the puts with this key.
fn block(window: &Window, key: u64, rank: usize) -> Result<Vec<u8>, Failure> {
    Ok(contents(key ^ rank as u64, window.bytes(rank)? - BLOCK))
}

fn verify(round: &mut Round<'_>, what: &str, got: &[u8], wanted: &[u8]) -> Result<(), Failure> {
    round.watchdog.moved();
    round.tally.add(Count::Bytes, got.len() as u64);
    Ok(compare(got, wanted).map_err(|fault| format!("{what}: {fault}"))?)
}

fn verify_own(window: &Window, round: &mut Round<'_>, key: u64, what: &str) -> Result<(), Failure> {
    let wanted = block(window, key, window.rank())?;
    let mut got = vec![BLANK; wanted.len()];
    window.read(BLOCK, &mut got)?;
    verify(round, what, &got, &wanted)
}

fn expect(what: &str, got: u64, wanted: u64) -> Result<(), Failure> {
    if got == wanted { Ok(()) } else { Err(format!("{what} is {got} instead of {wanted}").into()) }
}

/// One rank puts a block, and another gets it in the next epoch.
fn by_fence(window: &mut Window, round: &mut Round<'_>) -> Result<(), Failure> {
    let (key, (to, _), (from, _)) = (round.common.u64(..), ring(window, round), ring(window, round));
    let (data, wanted) = (block(window, key, to)?, block(window, key, from)?);
    let (rank, size) = (window.rank() as u64, window.size() as u64);
    let (mut got, mut sum, addend) = (vec![BLANK; wanted.len()], [0], [rank + 1]);
    let adder = round.common.usize(..window.size());
    let mut fences = window.fences()?;
    fences.epoch(|epoch| {
        epoch.put(to, BLOCK, &data)?;
        epoch.accumulate(adder, SUM, &addend, Operation::Sum)
    })?;
    fences.epoch(|epoch| {
        epoch.get(from, BLOCK, &mut got)?;
        epoch.get(adder, SUM, &mut sum)
    })?;
    round.tally.add(Count::Fences, 2u8);
    verify(round, &format!("a get from rank {from} after a fence"), &got, &wanted)?;
    verify_own(window, round, key, "a put before a fence")?;
    expect("the sum of the accumulates before a fence", sum[0], size * (size + 1) / 2)
}

/// One rank replaces a block atomically, which must give it what the owner wrote before it posted.
fn by_post(window: &Window, round: &mut Round<'_>) -> Result<(), Failure> {
    let (old_key, key, (to, from)) = (round.common.u64(..), round.common.u64(..), ring(window, round));
    let (data, wanted) = (block(window, key, to)?, block(window, old_key, to)?);
    let mut old = vec![BLANK; data.len()];
    window.write(BLOCK, &block(window, old_key, window.rank())?)?;
    let exposure = window.post(&[from])?;
    window.start(&[to], |epoch| epoch.get_accumulate(to, BLOCK, &data, &mut old, Operation::Replace))?;
    exposure.wait()?;
    round.tally.add(Count::Posts, 1u8);
    verify(round, &format!("a get-accumulate on rank {to} after its post"), &old, &wanted)?;
    verify_own(window, round, key, "a get-accumulate before a wait")
}

/// All contend for one rank's lock. No turn is drawn twice, and no guarded update is lost.
fn by_lock(world: &Channel, window: &Window, round: &mut Round<'_>) -> Result<(), Failure> {
    let (target, epochs) = (round.common.usize(..window.size()), round.common.u64(1..=8));
    let mut totals = [0, 0];
    for _ in 0..epochs {
        let is_exclusive = round.own.bool();
        let lock = if is_exclusive { Lock::Exclusive } else { Lock::Shared };
        totals[0] += window.lock(target, lock, |epoch| {
            if is_exclusive {
                let mut count = [0u64];
                epoch.scope(|scope| scope.get(target, GUARDED, &mut count))?;
                count[0] += 1;
                epoch.scope(|scope| scope.put(target, GUARDED, &count))?;
            }
            epoch.fetch_and_op(target, TURN, 1u64, Operation::Sum)
        })?;
        totals[1] += u64::from(is_exclusive);
        round.watchdog.moved();
    }
    round.tally.add(Count::Locks, epochs);
    world.all_reduce(&mut totals, u64::wrapping_add)?;
    let (turns, mut guarded) = (epochs * window.size() as u64, [0]);
    window.lock(target, Lock::NoCheck, |epoch| epoch.get(target, GUARDED, &mut guarded))?;
    expect("the sum of the turns drawn under locks", totals[0], turns * (turns - 1) / 2)?;
    expect("the count of updates under exclusive locks", guarded[0], totals[1])
}
