//! Each operation, on each type and at many sizes.

use std::fmt::Debug;

use ofi_mtl::testing::Outcome;
use ofi_mtl::window::{Lock, Number, Operation};
use ofi_mtl::{Endpoint, Window, op};
use ofi_mtl_tests::payload::{blank, make, verify};

use crate::{RANKS, own_bytes, own_word, world_of};

crate::cases![
    puts_and_gets_of_any_size,
    every_operation_on_every_type,
    accumulates_are_atomic,
    accumulates_keep_their_origins_order,
    one_rank_wins_each_swap,
    thousands_of_gets_are_pending_at_once,
    windows_differ_in_size_and_coexist_with_messages,
];

fn puts_and_gets_of_any_size(endpoint: &Endpoint) -> Outcome {
    const EDGE: usize = 3;
    let (mut window, rank) = (world_of(endpoint).window(2 << 20)?, endpoint.rank());
    let sizes = [0, 1, 7, 8, 17, 4096, 16_320, 16_321, 65_536, 65_537, (1 << 20) + 5];
    for (index, len) in sizes.into_iter().enumerate() {
        let (to, seed) = ((rank + index) % RANKS, |rank| (index * RANKS + rank) as u64);
        let (data, mut back) = (make(seed(to), len), blank(len));
        let beyond = own_bytes(&window, EDGE + len, 8);
        window.fence(|epoch| epoch.put(to, EDGE, &data))?;
        verify(seed(rank), &own_bytes(&window, EDGE, len));
        assert_eq!((own_bytes(&window, 0, EDGE), own_bytes(&window, EDGE + len, 8)), (vec![0; EDGE], beyond));
        window.fence(|epoch| epoch.get(to ^ 2, EDGE, &mut back))?;
        verify(seed(to ^ 2), &back);
    }
    Ok(window.free()?)
}

type Model<T> = (Operation, fn(T, T) -> T);

/// Applies each operation to every pair of `values`, with and without a fetch.
fn compare_with_model<T: Number + Debug>(window: &mut Window, values: &[T], models: &[Model<T>]) -> Outcome {
    let (before, operands): (Vec<T>, Vec<T>) =
        values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).unzip();
    let (to, len) = ((window.rank() + 1) % RANKS, size_of_val(&before[..]));
    let mut olds = vec![vec![T::zeroed(); before.len()]; models.len()];
    window.write(0, &before.repeat(2 * models.len()))?;
    window.fence(|epoch| {
        for (index, (&(operation, _), old)) in models.iter().zip(&mut olds).enumerate() {
            epoch.accumulate(to, 2 * index * len, &operands, operation)?;
            epoch.get_accumulate(to, (2 * index + 1) * len, &operands, old, operation)?;
        }
        Ok(())
    })?;
    // As text, so that NaN equals NaN.
    for (index, ((operation, model), old)) in models.iter().zip(olds).enumerate() {
        let wanted: Vec<T> = before.iter().zip(&operands).map(|(&a, &b)| model(a, b)).collect();
        let mut after = vec![T::zeroed(); 2 * wanted.len()];
        window.read(2 * index * len, &mut after)?;
        let what = format!("{operation:?} on {}", std::any::type_name::<T>());
        assert_eq!(format!("{after:?}"), format!("{:?}", wanted.repeat(2)), "{what}");
        assert_eq!(format!("{old:?}"), format!("{before:?}"), "{what}");
    }
    let (a, b) = (values[0], values[1]);
    window.write(0, &[a])?;
    let seen = window.fence(|epoch| {
        let (missed, hit) = (epoch.compare_and_swap(to, 0, b, b)?, epoch.compare_and_swap(to, 0, a, b)?);
        let replaced = epoch.fetch_and_op(to, 0, a, Operation::Replace)?;
        Ok([missed, hit, replaced, epoch.fetch_and_op(to, 0, b, Operation::NoOp)?])
    })?;
    assert_eq!(format!("{seen:?}"), format!("{:?}", [a, a, b, a]));
    Ok(())
}

fn every_operation_on_every_type(endpoint: &Endpoint) -> Outcome {
    use Operation::*;
    let mut window = world_of(endpoint).window(16 << 10)?;
    macro_rules! integers {
        ($($t:ty),*) => {$(
            compare_with_model::<$t>(&mut window, &[<$t>::MAX, 6, 0, <$t>::MIN, !2], &[
                (Sum, <$t>::wrapping_add), (Product, <$t>::wrapping_mul), (Min, Ord::min), (Max, Ord::max),
                (And, op::and), (Or, op::or), (Xor, op::xor), (Replace, |_, b| b), (NoOp, |a, _| a),
            ])?;
        )*};
    }
    macro_rules! floats {
        ($($t:ty),*) => {$(
            compare_with_model::<$t>(&mut window, &[1.5, -2.25, 0.0, <$t>::INFINITY, <$t>::NAN], &[
                (Sum, op::sum), (Product, op::product), (Min, op::min), (Max, op::max),
                (Replace, |_, b| b), (NoOp, |a, _| a),
            ])?;
        )*};
    }
    integers!(i8, i16, i32, i64, u8, u16, u32, u64);
    floats!(f32, f64);
    Ok(window.free()?)
}

fn accumulates_are_atomic(endpoint: &Endpoint) -> Outcome {
    const COUNT: usize = 40_000;
    const TIMES: usize = 10;
    let mut window = world_of(endpoint).window(COUNT * 12)?;
    let (integers, floats) = (vec![1u32; COUNT], vec![0.5f64; COUNT]);
    window.fence(|epoch| {
        (0..TIMES).try_for_each(|_| {
            epoch.accumulate(0, 0, &floats, Operation::Sum)?;
            epoch.accumulate(0, COUNT * 8, &integers, Operation::Sum)
        })
    })?;
    let (mut integers, mut floats) = (integers, floats);
    window.lock(0, Lock::Shared, |epoch| {
        epoch.get_accumulate(0, 0, &[], &mut floats, Operation::NoOp)?;
        epoch.get(0, COUNT * 8, &mut integers)
    })?;
    assert!(integers.iter().all(|&sum| sum as usize == RANKS * TIMES));
    assert!(floats.iter().all(|&sum| sum == (RANKS * TIMES) as f64 / 2.0));
    Ok(window.free()?)
}

fn accumulates_keep_their_origins_order(endpoint: &Endpoint) -> Outcome {
    let (mut window, to) = (world_of(endpoint).window(1 << 20)?, endpoint.rank() ^ 3);
    let (long, mut seen) = (vec![5u64; 1 << 17], [0u64]);
    let last = 8 * (long.len() - 1);
    window.fence(|epoch| {
        epoch.accumulate(to, 0, &long, Operation::Replace)?;
        epoch.accumulate(to, last, &[3u64], Operation::Product)?;
        epoch.get_accumulate(to, last, &[1], &mut seen, Operation::Sum)?;
        epoch.accumulate(to, last, &[2u64], Operation::Product)
    })?;
    assert_eq!((seen, own_word(&window, last)), ([15], 32));
    Ok(window.free()?)
}

fn one_rank_wins_each_swap(endpoint: &Endpoint) -> Outcome {
    let world = world_of(endpoint);
    let (window, mut wins) = (world.window(2 * 20)?, [0u8; 20]);
    window.lock(1, Lock::Shared, |epoch| {
        for (index, won) in wins.iter_mut().enumerate() {
            *won = u8::from(epoch.compare_and_swap(1, 2 * index, 0, -1 - world.rank() as i16)? == 0);
        }
        Ok(())
    })?;
    world.all_reduce(&mut wins, op::sum)?;
    assert_eq!(wins, [1; 20]);
    Ok(window.free()?)
}

/// More than a target keeps answers for.
fn thousands_of_gets_are_pending_at_once(endpoint: &Endpoint) -> Outcome {
    let (mut window, rank) = (world_of(endpoint).window(20_000)?, endpoint.rank());
    let mut bytes = blank(20_000);
    window.write(0, &make(rank as u64, bytes.len()))?;
    window.fence(|epoch| {
        bytes.chunks_mut(1).enumerate().try_for_each(|(at, byte)| epoch.get(rank ^ 2, at, byte))
    })?;
    verify(rank as u64 ^ 2, &bytes);
    Ok(window.free()?)
}

fn windows_differ_in_size_and_coexist_with_messages(endpoint: &Endpoint) -> Outcome {
    let (world, rank) = (world_of(endpoint), endpoint.rank());
    // The ranks of this channel are not the job's.
    let pair = world.split(rank % 2, RANKS - rank)?;
    let (mut all, mut of_pair) = (world.window(8 * rank)?, pair.window(8)?);
    assert!((0..RANKS).all(|other| all.bytes(other).is_ok_and(|bytes| bytes == 8 * other)));
    let (mine, mut heard, other) = ([rank as u64 + 10], [0u64], 1 - pair.rank());
    all.fence(|outer| {
        outer.put(3, 8 * (rank % 3), if rank == 3 { &[] } else { &mine })?;
        outer.put::<u8>(0, 0, &[])?;
        of_pair.fence(|inner| {
            inner.put(other, 0, &mine)?;
            pair.send(other, 1, &mine)?;
            pair.recv(other, 1, &mut heard)
        })
    })?;
    assert_eq!([own_word(&of_pair, 0), heard[0]], [(rank ^ 2) as u64 + 10; 2]);
    assert!(rank != 3 || [0, 8, 16].map(|offset| own_word(&all, offset)) == [10, 11, 12]);
    all.free()?;
    of_pair.free()?;
    Ok(pair.free()?)
}
