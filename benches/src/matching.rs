//! The cost of matching against the depth of the queues. A rank sends to itself, so no transport counts.
//!
//! Message `t` has tag `t`. Every other receive takes any source. The receives of the last quarter take
//! any tag too, and the others are matched in the reverse of their queue's order.

use std::time::Instant;

use ofi_mtl::{Channel, Endpoint};

use crate::{Result, expect, rounds};

pub(crate) fn main(depth: i32) -> Result {
    let endpoint = Endpoint::join()?;
    let (world, mut landing) = (endpoint.world(), vec![[0]; depth as usize]);
    let posted = per_message(depth, |turn| posted(&world, &mut landing, turn))?;
    println!("match-posted-{depth} {posted:.3} us");
    let unexpected = per_message(depth, |turn| unexpected(&world, depth, turn))?;
    println!("match-unexpected-{depth} {unexpected:.3} us");
    Ok(endpoint.close()?)
}

/// In microseconds. `fill_and_drain` gets the number of its turn.
fn per_message(depth: i32, mut fill_and_drain: impl FnMut(u64) -> Result) -> Result<f64> {
    let seconds = rounds::median(|turns| {
        let start = Instant::now();
        (0..turns).try_for_each(&mut fill_and_drain).map(|()| start.elapsed().as_secs_f64())
    })?;
    Ok(seconds / f64::from(depth) * 1e6)
}

/// How many receives name their tag. At depth 1 the one receive does so in three turns of four.
fn named(depth: i32, turn: u64) -> i32 {
    depth - depth / 4 - i32::from(depth == 1 && turn % 4 == 3)
}

fn source(world: &Channel, tag: i32, turn: u64) -> Option<usize> {
    ((tag as u64 + turn).is_multiple_of(2)).then_some(world.rank())
}

/// The tags in the order in which they are matched.
fn order(depth: i32, named: i32) -> impl Iterator<Item = i32> {
    (0..named).rev().chain(named..depth)
}

fn posted(world: &Channel, landing: &mut [[u64; 1]], turn: u64) -> Result {
    let depth = landing.len() as i32;
    let named = named(depth, turn);
    world.scope(|scope| {
        for (word, tag) in landing.iter_mut().zip(0..) {
            scope.recv(source(world, tag, turn), (tag < named).then_some(tag), word)?;
        }
        order(depth, named).try_for_each(|tag| world.send(world.rank(), tag, &[tag as u64 + turn]))
    })?;
    landing.iter().zip(turn..).try_for_each(|(&[word], number)| expect(word, number))
}

fn unexpected(world: &Channel, depth: i32, turn: u64) -> Result {
    let (named, mut word) = (named(depth, turn), [0]);
    (0..depth).try_for_each(|tag| world.send(world.rank(), tag, &[tag as u64 + turn]))?;
    order(depth, named).try_for_each(|tag| {
        world.recv(source(world, tag, turn), (tag < named).then_some(tag), &mut word)?;
        expect(word[0], tag as u64 + turn)
    })
}
