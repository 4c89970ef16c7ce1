use std::time::{Duration, Instant};

use ofi_mtl::ErrorKind::{InvalidArgument, TimedOut};
use ofi_mtl::{Any, Endpoint};

use crate::{BRIEF, LARGE, jobs, kind, on_each_path, pattern};

#[test]
fn a_receive_that_times_out_loses_nothing() {
    on_each_path(2, |world| {
        let mut buffer = [7u8; 2];
        let start = Instant::now();
        assert_eq!(kind(world.with_deadline(start + BRIEF).recv(Any, 1, &mut buffer)), Some(TimedOut));
        assert!(start.elapsed() >= BRIEF);
        let hasty = world.with_timeout(Duration::ZERO);
        assert_eq!(kind(hasty.recv_vec::<u8>(Any, Any)), Some(TimedOut));
        assert_eq!(kind(hasty.probe(Any, Any)), Some(TimedOut));
        assert_eq!(kind(hasty.claim(Any, Any)), Some(TimedOut));
        assert_eq!(kind(hasty.scope(|s| s.recv(Any, 1, &mut buffer).map(drop))), Some(TimedOut));
        world.barrier()?;
        world.send(1 - world.rank(), 1, b"ok")?;
        assert_eq!(world.with_timeout(Duration::MAX).recv_vec::<u8>(Any, 1)?.0, b"ok");
        assert_eq!(buffer, [7; 2]);
        Ok(())
    });
}

#[test]
fn a_send_that_times_out_is_still_delivered_as_it_was() {
    on_each_path(2, |world| {
        if world.rank() == 0 {
            let (hasty, mut data) = (world.with_timeout(BRIEF), pattern(LARGE));
            assert_eq!(kind(hasty.send(1, 1, &data)), Some(TimedOut));
            assert_eq!(kind(hasty.ssend(1, 1, &data[..8])), Some(TimedOut));
            assert_eq!(kind(hasty.scope(|s| s.send(1, 1, &data).map(drop))), Some(TimedOut));
            data.fill(0);
            return Ok(world.barrier()?);
        }
        world.barrier()?;
        for len in [LARGE, 8, LARGE] {
            assert!(world.recv_vec::<u8>(0, 1)?.0 == pattern(len));
        }
        Ok(())
    });
}

#[test]
fn other_traffic_does_not_postpone_a_deadline() {
    on_each_path(2, |world| {
        if world.rank() == 0 {
            world.probe(1, 2)?;
            assert_eq!(kind(world.with_timeout(BRIEF).recv::<u8>(1, 1, &mut [])), Some(TimedOut));
            world.send::<u8>(1, 3, &[])?;
            while world.recv::<u8>(1, Any, &mut [])?.tag() == 2 {}
            return Ok(());
        }
        while world.try_probe(0, 3)?.is_none() {
            world.send::<u8>(0, 2, &[])?;
        }
        Ok(world.send::<u8>(0, 4, &[])?)
    });
}

#[test]
fn a_blocking_send_to_oneself_never_hangs() {
    on_each_path(1, |world| {
        world.send(0, 1, &pattern(LARGE))?;
        assert_eq!(kind(world.ssend(0, 2, b"unmatched")), Some(InvalidArgument));
        assert!(world.recv_vec::<u8>(0, 1)?.0 == pattern(LARGE));
        assert_eq!(world.recv_vec::<u8>(0, 2)?.0, b"unmatched");
        let posted = world.irecv_vec::<u8>(0, 3);
        world.ssend(0, 3, &pattern(LARGE))?;
        assert!(posted.wait().1 == pattern(LARGE));
        Ok(())
    });
}

#[test]
fn closing_gives_up_at_its_deadline() {
    for job in jobs(2) {
        job.run(|| {
            let endpoint = Endpoint::join()?;
            let world = endpoint.world();
            world.barrier()?;
            if world.rank() == 0 {
                drop(world.isend(1, 1, pattern(LARGE)));
                assert_eq!(kind(endpoint.close_timeout(BRIEF)), Some(TimedOut));
            } else {
                std::thread::sleep(Duration::from_secs(1));
            }
            Ok(())
        });
    }
}
