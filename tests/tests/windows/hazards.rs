//! The races that one-sided communication is known for.

use ofi_mtl::Endpoint;
use ofi_mtl::testing::Outcome;
use ofi_mtl::window::{Epoch, Lock, Operation};
use ofi_mtl_tests::payload::{blank, make, verify};

use crate::{await_signal, linger, own_bytes, own_word, signal, world_of};

crate::cases![
    no_epoch_ends_before_its_answers_have_left,
    the_barrier_of_a_fence_follows_the_remote_operations,
    a_post_is_kept_for_its_own_epoch,
    an_unlock_returns_once_the_put_has_landed,
    a_local_spin_serves_the_others,
];

/// Rank 2 overwrites its part, from the end, as soon as its epoch lets it.
fn no_epoch_ends_before_its_answers_have_left(endpoint: &Endpoint) -> Outcome {
    const LEN: usize = 16 << 20;
    let (world, rank) = (world_of(endpoint), endpoint.rank());
    let mut window = world.window(if rank == 2 { LEN + 4 } else { 0 })?;
    let old = if rank == 2 { make(1, LEN) } else { Vec::new() };
    for (sync, accumulates) in [("fence", false), ("post", false), ("lock", false), ("fence", true)] {
        let len = if accumulates { LEN / 8 } else { LEN };
        let mut got = blank(if rank == 0 { len } else { 0 });
        fn fetch<'env>(
            epoch: &Epoch<'_, 'env>,
            got: &'env mut [u8],
            accumulates: bool,
        ) -> ofi_mtl::Result<()> {
            match got.len() {
                0 => return Ok(()),
                _ if accumulates => epoch.get_accumulate(2, 0, &[], got, Operation::NoOp)?,
                _ => epoch.get(2, 0, got)?,
            }
            epoch.put(2, LEN, &[1u32])
        }
        let overwrite = |window: &ofi_mtl::Window| window.write(len - 4096, &[0u8; 4096]);
        window.write(0, &old)?;
        world.barrier()?;
        match (sync, rank) {
            ("fence", _) => window.fence(|epoch| fetch(epoch, &mut got, accumulates))?,
            ("post", 0) => window.start(&[2], |epoch| fetch(epoch, &mut got, accumulates))?,
            ("post", 2) => window.post(&[0])?.wait()?,
            ("lock", 0) => window.lock(2, Lock::Shared, |epoch| {
                epoch.flush(2)?;
                signal(&world, 2)?;
                epoch.get(2, 0, &mut got)
            })?,
            ("lock", 2) => {
                await_signal(&world, 0)?;
                window.lock(2, Lock::Exclusive, |_| overwrite(&window))?;
            }
            _ => {}
        }
        if rank == 2 {
            overwrite(&window)?;
        }
        verify(1, &got);
        world.barrier()?;
    }
    Ok(window.free()?)
}

/// Rank 1 fills its part late. Its neighbour puts to the start, and rank 2 to the rest.
fn the_barrier_of_a_fence_follows_the_remote_operations(endpoint: &Endpoint) -> Outcome {
    const LEN: usize = 8 << 20;
    let (world, rank) = (world_of(endpoint), endpoint.rank());
    let mut window = world.window(if rank == 1 { 8 + LEN } else { 0 })?;
    let (far, mut last) = (make(2, if rank == 2 { LEN } else { 0 }), [0u8; 8]);
    if rank == 1 {
        linger(endpoint, 100);
        window.write(0, &blank(8 + LEN))?;
    }
    let mut fences = window.fences()?;
    fences.epoch(|epoch| match rank {
        0 => epoch.put(1, 0, &[11u64]),
        2 => epoch.put(1, 8, &far),
        _ => Ok(()),
    })?;
    fences.epoch(|epoch| epoch.get(1, LEN, &mut last))?;
    assert_eq!(last, make(2, LEN)[LEN - 8..]);
    if rank == 1 {
        assert_eq!(own_word(&window, 0), 11);
        verify(2, &own_bytes(&window, 8, LEN));
    }
    Ok(window.free()?)
}

fn a_post_is_kept_for_its_own_epoch(endpoint: &Endpoint) -> Outcome {
    let (world, rank) = (world_of(endpoint), endpoint.rank());
    for (late, early) in [(1, 2), (2, 1)] {
        let window = world.window(8)?;
        window.post(&[])?.wait()?;
        window.start(&[], |_| Ok(()))?;
        if rank == 0 {
            await_signal(&world, early)?;
            signal(&world, late)?;
            window.start(&[late], |epoch| epoch.put(late, 0, &[1u64]))?;
            window.start(&[early], |epoch| epoch.put(early, 0, &[2u64]))?;
            window.start(&[early, late], |_| Ok(()))?;
        } else if rank == late {
            await_signal(&world, 0)?;
            linger(endpoint, 50);
            assert_eq!(own_word(&window, 0), 0);
            window.post(&[0])?.wait()?;
            assert_eq!(own_word(&window, 0), 1);
        } else if rank == early {
            let exposure = window.post(&[0])?;
            signal(&world, 0)?;
            exposure.wait()?;
            assert_eq!(own_word(&window, 0), 2);
        }
        if rank == late || rank == early {
            window.post(&[0])?.wait()?;
        }
        window.free()?;
    }
    Ok(())
}

fn an_unlock_returns_once_the_put_has_landed(endpoint: &Endpoint) -> Outcome {
    let (world, rank) = (world_of(endpoint), endpoint.rank());
    let window = world.window(1 << 20)?;
    for (seed, target, reader) in [(1, 1, 2), (2, 2, 3), (3, 3, 1)] {
        if rank == 0 {
            let data = make(seed, 1 << 20);
            window.lock(target, Lock::Exclusive, |epoch| epoch.put(target, 0, &data))?;
            signal(&world, reader)?;
        } else if rank == reader {
            let mut got = blank(1 << 20);
            await_signal(&world, 0)?;
            window.lock(target, Lock::NoCheck, |epoch| epoch.get(target, 0, &mut got))?;
            verify(seed, &got);
        }
    }
    Ok(window.free()?)
}

fn a_local_spin_serves_the_others(endpoint: &Endpoint) -> Outcome {
    let world = world_of(endpoint);
    let window = world.window(8)?;
    if world.rank() == 0 {
        window.lock(0, Lock::Shared, |epoch| {
            while epoch.fetch_and_op(0, 0, 0u64, Operation::NoOp)? < 3000 {
                epoch.flush(0)?;
                // Others may need this core. It is no call on the library.
                std::thread::yield_now();
            }
            Ok(())
        })?;
    } else {
        for _ in 0..20 {
            window.lock(0, Lock::Shared, |epoch| {
                (0..50).try_for_each(|_| epoch.accumulate(0, 0, &[1u64], Operation::Sum))
            })?;
        }
    }
    world.barrier()?;
    assert!(world.rank() != 0 || own_word(&window, 0) == 3000);
    Ok(window.free()?)
}
