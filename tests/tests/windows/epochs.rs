//! Fences, and post and start.

use std::time::Duration;

use ofi_mtl::testing::Outcome;
use ofi_mtl::window::Lock;
use ofi_mtl::{Endpoint, ErrorKind};

use crate::{RANKS, await_signal, own_word, refused, signal, world_of};

crate::cases![
    each_fence_shows_the_epoch_before_it,
    assertions_save_their_messages,
    a_test_ends_an_exposure_only_after_its_origins,
    a_start_that_times_out_can_be_repeated,
];

fn each_fence_shows_the_epoch_before_it(endpoint: &Endpoint) -> Outcome {
    let (mut window, rank) = (world_of(endpoint).window(16)?, endpoint.rank());
    let mut fences = window.fences()?;
    for step in 1..=40 {
        let (new, mut old) = ([step as u64], [0u64]);
        fences.epoch(|epoch| {
            epoch.put((rank + step) % RANKS, step % 2 * 8, &new)?;
            epoch.get((rank + step / RANKS) % RANKS, (step + 1) % 2 * 8, &mut old)
        })?;
        assert_eq!(old, [step as u64 - 1]);
    }
    Ok(window.free()?)
}

fn assertions_save_their_messages(endpoint: &Endpoint) -> Outcome {
    let (world, other) = (world_of(endpoint), endpoint.rank() ^ 2);
    let mut window = world.window(8)?;
    window.fence(|_| Ok(()))?;
    let before = endpoint.counters().frames_sent;
    for _ in 0..20 {
        window.fences()?;
        window.lock(other, Lock::NoCheck, |_| Ok(()))?;
    }
    let exposure = window.post_no_check(&[other])?;
    assert_eq!(endpoint.counters().frames_sent, before);
    world.barrier()?;
    window.start_no_check(&[other], |epoch| epoch.put(other, 0, &[9u64]))?;
    exposure.wait()?;
    assert_eq!(own_word(&window, 0), 9);
    Ok(window.free()?)
}

fn a_test_ends_an_exposure_only_after_its_origins(endpoint: &Endpoint) -> Outcome {
    let (world, rank) = (world_of(endpoint), endpoint.rank());
    let window = world.window(8 * RANKS)?;
    if rank == 0 {
        let mut exposure = window.post(&[3, 1, 2])?;
        for origin in 1..RANKS {
            assert!(!exposure.test()?);
            signal(&world, origin)?;
        }
        while !exposure.test()? {
            std::thread::yield_now();
        }
        assert_eq!([8, 16, 24].map(|offset| own_word(&window, offset)), [1, 2, 3]);
    } else {
        let mine = [rank as u64];
        await_signal(&world, 0)?;
        window.start(&[0], |epoch| epoch.put(0, 8 * rank, &mine))?;
    }
    Ok(window.free()?)
}

fn a_start_that_times_out_can_be_repeated(endpoint: &Endpoint) -> Outcome {
    let (world, other) = (world_of(endpoint), endpoint.rank() ^ 3);
    let mut window = world.window(8)?;
    window.set_timeout(Some(Duration::from_millis(20)));
    refused(window.start(&[other], |_| Ok(())), ErrorKind::TimedOut, "`start`");
    window.set_timeout(Some(Duration::from_secs(30)));
    world.barrier()?;
    let exposure = window.post(&[other])?;
    window.start(&[other], |epoch| epoch.put(other, 0, &[4u64]))?;
    exposure.wait()?;
    assert_eq!(own_word(&window, 0), 4);
    Ok(window.free()?)
}
