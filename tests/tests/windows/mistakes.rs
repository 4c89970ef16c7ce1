//! What a program can get wrong, short of dying.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ofi_mtl::testing::Outcome;
use ofi_mtl::window::{Assertions, Lock, Operation, RawWindow};
use ofi_mtl::{Endpoint, ErrorKind};

use crate::{RANKS, own_bytes, refused, world_of};

crate::cases![
    operations_outside_the_window_are_refused,
    epochs_that_conflict_are_refused,
    a_window_that_one_cannot_have_is_an_error_on_all,
    a_dropped_window_fails_those_who_wait,
    a_fence_that_times_out_fails_on_all,
    a_panic_under_a_lock_fails_those_who_want_it,
    unlike_assertions_are_an_error,
];

fn operations_outside_the_window_are_refused(endpoint: &Endpoint) -> Outcome {
    const BAD: ErrorKind = ErrorKind::InvalidArgument;
    let (mut window, to) = (world_of(endpoint).window(16)?, endpoint.rank() ^ 2);
    let (mut bytes, mut words) = ([0u8; 17], [0u64; 2]);
    window.fence(|epoch| {
        refused(epoch.put(to, 9, &[1u64]), BAD, "which has 16 bytes");
        refused(epoch.put(to, usize::MAX - 3, &[1u64]), BAD, "do not lie in");
        refused(epoch.put::<u8>(to, 17, &[]), BAD, "do not lie in");
        refused(epoch.get(to, 0, &mut bytes), BAD, "17 bytes at offset 0");
        refused(epoch.fetch_and_op(to, 16, 1u8, Operation::Sum), BAD, "do not lie in");
        refused(epoch.compare_and_swap(to, 2, 0u32, 1), BAD, "multiple of 4");
        refused(epoch.accumulate(to, 4, &[1u64], Operation::Sum), BAD, "multiple of 8");
        refused(epoch.accumulate(to, 0, &[1.0f32], Operation::Xor), BAD, "integer");
        refused(epoch.get_accumulate(to, 0, &[1], &mut words, Operation::Sum), BAD, "as many");
        refused(epoch.put(RANKS, 0, &[1u8]), BAD, "no rank 4");
        epoch.put(to, 15, &[1u8])
    })?;
    refused(window.write(16, &[1u8]), BAD, "do not lie in");
    refused(window.read(usize::MAX, &mut [0u8]), BAD, "do not lie in");
    refused(window.lock(RANKS, Lock::Shared, |_| Ok(())), BAD, "no rank 4");
    refused(window.post(&[1, RANKS]), BAD, "no rank 4");
    refused(window.start(&[1, 2, 1], |_| Ok(())), BAD, "twice");
    assert_eq!(own_bytes(&window, 0, 16), (1u128 << 120).to_le_bytes());
    Ok(window.free()?)
}

fn epochs_that_conflict_are_refused(endpoint: &Endpoint) -> Outcome {
    let (window, rank) = (world_of(endpoint).window(8)?, endpoint.rank());
    window.lock(2, Lock::Shared, |epoch| {
        assert!(endpoint.snapshot().to_string().contains("a window of 4 ranks, locking ranks [2]"));
        refused(epoch.put(1, 0, &[1u8]), ErrorKind::Epoch, "not rank 1");
        refused(window.lock(2, Lock::Shared, |_| Ok(())), ErrorKind::Epoch, "already");
        refused(window.lock_all(Lock::Shared, |_| Ok(())), ErrorKind::Epoch, "a lock epoch");
        refused(window.start(&[], |_| Ok(())), ErrorKind::Epoch, "a lock epoch");
        Ok(())
    })?;
    let exposure = window.post(&[rank])?;
    refused(window.post(&[]), ErrorKind::Epoch, "already");
    window.start(&[rank], |epoch| {
        refused(epoch.put(rank ^ 2, 0, &[1u8]), ErrorKind::Epoch, "no epoch is open on rank");
        refused(window.lock(0, Lock::Shared, |_| Ok(())), ErrorKind::Epoch, "`complete`");
        Ok(())
    })?;
    exposure.wait()?;
    Ok(window.free()?)
}

fn a_window_that_one_cannot_have_is_an_error_on_all(endpoint: &Endpoint) -> Outcome {
    let world = world_of(endpoint);
    for bytes in [usize::MAX, usize::MAX / 4] {
        refused(world.window(if world.rank() == 2 { bytes } else { 8 }), ErrorKind::Limit, "rank 2");
    }
    Ok(world.window(8)?.free()?)
}

fn a_dropped_window_fails_those_who_wait(endpoint: &Endpoint) -> Outcome {
    let mut window = world_of(endpoint).window(8)?;
    if endpoint.rank() != 1 {
        let error = refused(window.fence(|_| Ok(())), ErrorKind::PeerClosed, "has left the window");
        assert_eq!(error.rank(), Some(1));
    }
    Ok(())
}

fn a_fence_that_times_out_fails_on_all(endpoint: &Endpoint) -> Outcome {
    let world = world_of(endpoint);
    let (mut window, mut got) = (world.window(8)?, [0u64]);
    if world.rank() == 0 {
        window.set_timeout(Some(Duration::from_millis(20)));
        refused(window.fence(|epoch| epoch.get(2, 0, &mut got)), ErrorKind::TimedOut, "a fence");
    }
    world.barrier()?;
    refused(window.fence(|_| Ok(())).and(window.fence(|_| Ok(()))), ErrorKind::TimedOut, "allow more");
    assert_eq!(own_bytes(&window, 0, 8), [0; 8]);
    Ok(world.barrier()?)
}

fn a_panic_under_a_lock_fails_those_who_want_it(endpoint: &Endpoint) -> Outcome {
    let world = world_of(endpoint);
    let window = world.window(8)?;
    if world.rank() == 3 {
        let body = || {
            window.lock(0, Lock::Exclusive, |epoch| -> ofi_mtl::Result<()> {
                epoch.flush(0)?;
                std::panic::resume_unwind(Box::new(()))
            })
        };
        assert!(catch_unwind(AssertUnwindSafe(body)).is_err());
    }
    world.barrier()?;
    if world.rank() != 3 {
        let outcome = window.lock(0, Lock::Shared, |epoch| epoch.put(0, 0, &[1u8]));
        assert_eq!(refused(outcome, ErrorKind::PeerClosed, "never be released").rank(), Some(3));
    }
    world.barrier()?;
    assert_eq!(own_bytes(&window, 0, 1), [0]);
    Ok(())
}

/// Between ranks that share memory the assertion changes nothing, so there it cannot be wrong.
fn unlike_assertions_are_an_error(endpoint: &Endpoint) -> Outcome {
    let world = world_of(endpoint);
    let window = RawWindow::allocate(&world, 8)?;
    let mut assertions = Assertions::default();
    assertions.no_precede = world.rank() == 0;
    let outcome = window.fence(assertions).and_then(|()| window.fence(Assertions::default()));
    if endpoint.setup().rails.is_empty() {
        outcome?;
    } else {
        refused(outcome, ErrorKind::Epoch, "no-precede");
    }
    Ok(world.barrier()?)
}
