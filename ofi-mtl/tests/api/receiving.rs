use ofi_mtl::ErrorKind::{Cancelled, InvalidArgument, Limit, Truncated};
use ofi_mtl::{Any, Config, Endpoint, PeerName, Place};

use crate::futures::block_on;
use crate::{LARGE, jobs, kind, on_each_path, pattern};

#[test]
fn literals_ranks_and_wildcards_need_no_annotation() {
    on_each_path(3, |world| {
        match world.rank() {
            0 => {
                world.send(1, 7, &[1.0f64, 2.0])?;
                world.send(1, 7, &[3u32])?;
                world.send(1, 7, &[4u32])?;
            }
            1 => {
                let (values, status) = world.recv_vec::<f64>(Any, Any)?;
                assert_eq!((values, status.source(), status.tag()), (vec![1.0, 2.0], 0, 7));
                let (mut left, right, buffer) = (vec![0u32], vec![5u32], vec![0u32]);
                world.scope(|s| {
                    s.recv(0, 7, &mut left)?;
                    s.send(2, 7, &right)?;
                    Ok(())
                })?;
                let (result, buffer) = block_on(async { world.irecv(0, 7, buffer).await });
                assert_eq!((left, buffer, result?.count::<u32>()), (vec![3], vec![4], Some(1)));
            }
            rank => assert_eq!(world.recv_vec::<u32>(rank - 1, 7)?.0, [5]),
        }
        Ok(())
    });
}

#[test]
fn a_vector_is_refused_past_its_limit_or_in_parts_of_an_element() {
    on_each_path(2, |world| {
        if world.rank() == 0 {
            return [LARGE, 7, LARGE, 7].iter().try_for_each(|&len| Ok(world.ssend(1, 1, &pattern(len))?));
        }
        let frugal = world.with_vec_limit(LARGE - 1);
        let error = frugal.recv_vec::<u8>(0, 1).unwrap_err();
        assert_eq!((error.kind(), error.status().map(|status| status.bytes())), (Limit, Some(LARGE)));
        assert!(world.with_vec_limit(LARGE).recv_vec::<u8>(0, 1)?.0 == pattern(LARGE));
        assert_eq!(kind(world.recv_vec::<u32>(0, 1)), Some(InvalidArgument));
        assert_eq!(world.recv_vec::<u8>(0, 1)?.0, pattern(7));
        for expected in [Truncated, InvalidArgument] {
            let (result, values) = frugal.irecv_vec::<u32>(0, 1).wait();
            assert_eq!((kind(result), values), (Some(expected), vec![]));
        }
        Ok(())
    });
}

#[test]
fn a_claimed_message_is_received_in_each_form() {
    on_each_path(2, |world| {
        if world.rank() == 0 {
            return Ok(world.scope(|s| (1..=3).try_for_each(|len| s.ssend(1, 1, &b"abc"[..len]).map(drop)))?);
        }
        let (first, second, third) = (world.claim(0, 1)?, world.claim(0, 1)?, world.claim(0, 1)?);
        assert!(world.try_claim(0, Any)?.is_none());
        assert_eq!(third.recv_vec::<u8>()?.0, b"abc");
        assert_eq!(second.irecv(vec![0u8; 3]).wait().1, b"ab\0");
        let mut buffer = [0u8; 2];
        assert_eq!((first.recv(&mut buffer)?.bytes(), &buffer), (1, b"a\0"));
        Ok(())
    });
}

#[test]
fn the_buffer_comes_back_whatever_happens() {
    on_each_path(1, |world| {
        let (result, buffer) = world.isend(1, 1, vec![1u8]).wait();
        assert_eq!((kind(result), buffer), (Some(InvalidArgument), vec![1]));
        let mut request = world.irecv(0, 1, vec![2u8]);
        assert!(!request.test());
        request.cancel();
        let (result, buffer) = request.wait();
        assert_eq!((kind(result), buffer), (Some(Cancelled), vec![2]));
        Ok(())
    });
}

#[test]
fn endpoints_that_swap_addresses_talk_on_a_channel_of_their_choosing() {
    for job in jobs(1) {
        job.run(|| {
            let (config, names) = (Config::from_env()?, [0, 1].map(|rank| PeerName { job: 9, rank }));
            let open = |name| Endpoint::open_shared(&config, Place::new(name, 2).ranks_on_host(2));
            let (first, second) = (open(names[0])?, open(names[1])?);
            assert_eq!([second.add_peer(&first.address())?, first.add_peer(&second.address())?], names);
            let reversed = [names[1], names[0]];
            let (out, into) = (first.channel(5, 1, &reversed)?, second.channel(5, 0, &reversed)?);
            let sender = std::thread::spawn(move || out.ssend(0, 1, b"hello").and_then(|()| first.close()));
            let (text, status) = into.recv_vec::<u8>(Any, Any)?;
            assert_eq!((&text[..], status.source()), (&b"hello"[..], 1));
            second.close()?;
            Ok(sender.join().unwrap()?)
        });
    }
}

#[test]
fn a_vec_limit_below_the_eager_limit_admits_what_fits_under_provider_matching() {
    let job = ofi_mtl::testing::ranks(1).env("FI_PROVIDER", "tcp").env("OFI_MTL_MATCHING", "provider");
    job.run(|| {
        let endpoint = ofi_mtl::Endpoint::join()?;
        let request = endpoint.world().with_vec_limit(1024).irecv_vec::<u8>(0, 1);
        endpoint.world().send(0, 1, b"fits")?;
        assert_eq!(request.wait().1, b"fits");
        Ok(endpoint.close()?)
    });
}
