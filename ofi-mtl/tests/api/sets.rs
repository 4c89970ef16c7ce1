use std::time::Duration;

use ofi_mtl::testing::ranks;
use ofi_mtl::{Config, Endpoint, ErrorKind, PeerName, Place, RequestSet};

use crate::{BRIEF, kind, on_each_path};

#[test]
fn a_set_hands_out_any_and_all() {
    on_each_path(2, |world| {
        let peer = 1 - world.rank();
        let mut set: RequestSet<_> = (0..4).map(|tag| world.irecv(peer, tag, vec![0i32])).collect();
        assert!(set.test_any().is_none() && set.wait_any_timeout(BRIEF).is_none());
        world.barrier()?;
        world.send(peer, 2, &[2])?;
        let (key, result, buffer) = set.wait_any().unwrap();
        assert_eq!((key, result?.tag(), buffer, set.len()), (2, 2, vec![2], 3));
        assert!(!set.test_all() && !set.wait_all_timeout(Duration::ZERO));
        world.barrier()?;
        set.cancel(1);
        world.send(peer, 3, &[3])?;
        world.send(peer, 0, &[9])?;
        let all: Vec<_> =
            set.wait_all().into_iter().map(|(result, buffer)| (kind(result), buffer[0])).collect();
        assert_eq!(all, [(None, 9), (Some(ErrorKind::Cancelled), 0), (None, 3)]);
        assert!(RequestSet::<Vec<u8>>::new().wait_any().is_none());
        Ok(())
    });
}

/// A scan for each request would take hours.
#[test]
fn a_million_requests_are_handed_out_one_by_one() {
    ranks(1).env("FI_PROVIDER", "").run(|| {
        let endpoint = Endpoint::join()?;
        let (world, tags) = (endpoint.world(), 0..1_000_000);
        let mut set: RequestSet<_> = tags.clone().map(|tag| world.irecv(0, tag, Vec::<u8>::new())).collect();
        for tag in tags.rev() {
            world.send::<u8>(0, tag, &[])?;
            assert_eq!(
                set.wait_any().map(|(key, result, _)| (key, kind(result))),
                Some((tag as usize, None))
            );
        }
        Ok(endpoint.close()?)
    });
}

#[test]
fn a_set_may_span_endpoints() {
    ranks(1).run(|| {
        let open = |job| Endpoint::open(&Config::default(), Place::new(PeerName { job, rank: 0 }, 1));
        let endpoints = [open(1)?, open(2)?];
        let mut set: RequestSet<_> =
            endpoints.iter().map(|each| each.world().irecv_vec::<u8>(0, 1)).collect();
        for index in [1, 0] {
            endpoints[index].world().send(0, 1, &[index as u8])?;
            assert_eq!(set.wait_any().map(|(key, _, data)| (key, data)), Some((index, vec![index as u8])));
        }
        Ok(())
    });
}

#[test]
fn awaiting_a_set_loses_nothing_to_a_timeout() {
    on_each_path(2, |world| {
        if world.rank() == 1 {
            for tag in [2, 1, 0] {
                world.recv::<u8>(0, 9, &mut [])?;
                std::thread::sleep(BRIEF);
                world.send(0, tag, &vec![tag as u8; crate::LARGE])?;
            }
            return Ok(());
        }
        tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
            let mut set: RequestSet<_> = (0..3).map(|tag| world.irecv_vec::<u8>(1, tag)).collect();
            assert!(tokio::time::timeout(BRIEF, set.any()).await.is_err());
            world.send::<u8>(1, 9, &[])?;
            let (key, result, bytes) = set.any().await.unwrap();
            assert_eq!((key, result?.tag(), bytes.len()), (2, 2, crate::LARGE));

            (0..2).try_for_each(|_| world.send::<u8>(1, 9, &[]))?;
            let firsts: Vec<_> = set.all().await.iter().map(|(_, bytes)| bytes[0]).collect();
            assert_eq!(firsts, [0, 1]);
            assert!(RequestSet::<Vec<u8>>::new().any().await.is_none());
            Ok(())
        })
    });
}
