use std::sync::Arc;

use ofi_mtl::{Any, Endpoint, ErrorKind};

use crate::{LARGE, jobs, kind, on_each_path, pattern};

#[test]
fn dropped_and_forgotten_sends_are_delivered() {
    on_each_path(2, |world| {
        if world.rank() == 0 {
            let data: Arc<[u8]> = pattern(LARGE).into();
            drop(world.isend(1, 1, Arc::clone(&data)));
            assert_eq!(Arc::strong_count(&data), 2);
            std::mem::forget(world.issend(1, 1, pattern(LARGE).into_boxed_slice()));
            drop(world.isend(1, 1, b"small"));
            world.barrier()?;
            while Arc::strong_count(&data) > 1 {
                world.try_probe(0, Any)?;
            }
            return Ok(());
        }
        world.barrier()?;
        for expected in [pattern(LARGE), pattern(LARGE), b"small".into()] {
            assert!(world.recv_vec::<u8>(0, 1)?.0 == expected);
        }
        Ok(())
    });
}

#[test]
fn a_dropped_receive_is_cancelled_and_a_forgotten_one_is_not() {
    on_each_path(2, |world| {
        if world.rank() == 0 {
            drop(world.irecv(1, 1, vec![0u8; 8]));
            drop(world.irecv_vec::<u8>(Any, Any));
            std::mem::forget(world.irecv(1, 2, vec![0u8; LARGE]));
            world.barrier()?;
            assert_eq!(world.recv_vec::<u8>(1, Any)?.0, b"kept");
            return Ok(());
        }
        world.barrier()?;
        world.ssend(0, 2, &pattern(LARGE))?;
        Ok(world.send(0, 1, b"kept")?)
    });
}

#[test]
fn a_dropped_message_lets_its_sender_complete() {
    on_each_path(2, |world| {
        for len in [8, LARGE] {
            match world.rank() {
                0 => world.ssend(1, 1, &pattern(len))?,
                _ => assert_eq!(world.claim(0, 1)?.status().bytes(), len),
            }
        }
        world.barrier()?;
        assert!(world.try_probe(Any, Any)?.is_none());
        Ok(world.barrier()?)
    });
}

#[test]
fn a_dropped_endpoint_closes_and_its_handles_fail() {
    for job in jobs(2) {
        job.run(|| {
            let endpoint = Endpoint::join()?;
            let world = endpoint.world();
            if world.rank() == 0 {
                let send = world.isend(1, 1, pattern(LARGE));
                drop(endpoint);
                assert_eq!(send.wait().0?.bytes(), LARGE);
                assert_eq!(kind(world.send(1, 1, b"late")), Some(ErrorKind::Closed));
                assert_eq!(kind(world.recv_vec::<u8>(Any, Any)), Some(ErrorKind::Closed));
            } else {
                assert!(world.recv_vec::<u8>(0, 1)?.0 == pattern(LARGE));
                assert_eq!(kind(world.recv::<u8>(0, 1, &mut [])), Some(ErrorKind::PeerClosed));
            }
            Ok(())
        });
    }
}

#[test]
fn a_panic_looks_like_a_crash() {
    for job in jobs(2) {
        let report = job.keep_going().report(|| {
            let endpoint = Endpoint::join()?;
            let world = endpoint.world();
            if world.rank() == 1 {
                world.recv::<u8>(0, 1, &mut [])?;
                panic!("on purpose");
            }
            world.send::<u8>(1, 1, &[])?;
            assert_eq!(kind(world.recv::<u8>(1, 1, &mut [])), Some(ErrorKind::PeerDied));
            Ok(())
        });
        let codes: Vec<_> = report.ranks().iter().map(|rank| rank.status.code()).collect();
        assert_eq!(codes, [Some(0), Some(101)], "{report:?}");
    }
}
