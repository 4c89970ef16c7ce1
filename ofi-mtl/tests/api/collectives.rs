use ofi_mtl::ErrorKind::{InvalidArgument, PeerDied, TimedOut};
use ofi_mtl::testing::Outcome;
use ofi_mtl::{Any, Channel, Endpoint, op};

use crate::{BRIEF, LARGE, jobs, kind, on_each_path, pattern};

fn every_collective(channel: &Channel) -> Outcome {
    let (rank, size) = (channel.rank(), channel.size());
    for (root, len) in (0..size).map(|root| (root, 3)).chain([(0, 0), (size - 1, LARGE)]) {
        let mut data = if rank == root { pattern(len) } else { vec![0; len] };
        channel.broadcast(root, &mut data)?;
        assert!(data == pattern(len));
    }
    for len in [0, 2, 20_000] {
        let all = channel.all_gather(&vec![rank; len])?;
        assert!(all.into_iter().eq((0..size).flat_map(|rank| vec![rank; len])));
        let mut sums: Vec<_> = (0..len).map(|at| at + rank).collect();
        channel.all_reduce(&mut sums, op::sum)?;
        assert!(sums.into_iter().eq((0..len).map(|at| at * size + size * (size - 1) / 2)));
    }
    let mut digits = [rank as u64 + 1];
    channel.all_reduce(&mut digits, |left, right| left * 10u64.pow(right.ilog10() + 1) + right)?;
    assert_eq!(digits[0].to_string(), "12345"[..size]);
    let mut greatest = [rank as f64, if rank == size / 2 { f64::NAN } else { 0.0 }];
    channel.all_reduce(&mut greatest, op::max)?;
    assert!(greatest[0] == (size - 1) as f64 && greatest[1].is_nan());
    Ok(())
}

#[test]
fn collectives_work_at_every_size_and_match_no_receive() {
    for size in 1..=5 {
        on_each_path(size, |world| {
            let mut wild = world.irecv_vec::<u8>(Any, Any);
            every_collective(world)?;
            assert!(!wild.test());
            Ok(world.barrier()?)
        });
    }
}

#[test]
fn nobody_leaves_a_barrier_before_the_last_has_come() {
    let nanoseconds = || {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        time.tv_sec * 1_000_000_000 + time.tv_nsec
    };
    on_each_path(5, |world| {
        for last in 0..world.size() {
            if world.rank() == last {
                std::thread::sleep(BRIEF);
            }
            let mut came = [nanoseconds()];
            world.barrier()?;
            let left = nanoseconds();
            world.all_reduce(&mut came, op::max)?;
            assert!(left >= came[0]);
        }
        Ok(())
    });
}

#[test]
fn a_mismatch_fails_every_member_and_harms_no_later_call() {
    on_each_path(5, |world| {
        let is_odd_one = world.rank() == 3;
        let mut data = vec![0u8; if is_odd_one { 1 } else { LARGE }];
        let results = [
            world.broadcast(0, &mut data),
            world.all_reduce(&mut data, op::xor),
            world.all_gather(&data).map(drop),
            world.broadcast(usize::from(is_odd_one), &mut [0u8]),
            world.broadcast(5, &mut [0u8]),
            if is_odd_one { world.barrier() } else { world.duplicate().map(drop) },
        ];
        assert_eq!(results.map(kind), [Some(InvalidArgument); 6]);
        every_collective(world)
    });
}

#[test]
fn a_dead_member_fails_every_survivor_and_is_named() {
    for job in jobs(4) {
        let report = job.keep_going().report(|| {
            let endpoint = Endpoint::join()?;
            let world = endpoint.world();
            let survivors = world.split(usize::from(world.rank() == 2), 0)?;
            if world.rank() == 2 {
                (0..3).try_for_each(|_| world.recv::<u8>(Any, 1, &mut []).map(drop))?;
                std::process::exit(9);
            }
            world.send::<u8>(2, 1, &[])?;
            let mut data = pattern(LARGE);
            for result in
                [world.broadcast(0, &mut data), world.all_reduce(&mut data, op::or), world.barrier()]
            {
                let error = result.unwrap_err();
                assert_eq!((error.kind(), error.rank()), (PeerDied, Some(2)), "{error}");
            }
            every_collective(&survivors)
        });
        let codes: Vec<_> = report.ranks().iter().map(|rank| rank.status.code()).collect();
        assert_eq!(codes, [0, 0, 9, 0].map(Some), "{report:?}");
    }
}

#[test]
fn a_member_that_times_out_leaves_nobody_waiting() {
    on_each_path(3, |world| {
        let mut data = pattern(LARGE);
        if world.rank() == 0 {
            assert_eq!(kind(world.with_timeout(BRIEF).all_reduce(&mut data, op::or)), Some(TimedOut));
            (1..3).try_for_each(|rank| world.send::<u8>(rank, 1, &[]))?;
        } else {
            world.recv::<u8>(0, 1, &mut [])?;
            assert_eq!(kind(world.all_reduce(&mut data, op::or)), Some(TimedOut));
        }
        every_collective(world)
    });
}
