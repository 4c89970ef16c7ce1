use ofi_mtl::ErrorKind::{Cancelled, InvalidArgument, Limit};
use ofi_mtl::{Any, Endpoint};

use crate::{LARGE, jobs, kind, on_each_path, pattern};

#[test]
fn a_split_groups_by_color_and_orders_by_key() {
    on_each_path(5, |world| {
        let half = world.split(world.rank() % 2, world.size() - world.rank())?;
        let members = half.all_gather(&[world.rank()])?;
        assert_eq!(members, if world.rank() % 2 == 0 { &[4, 2, 0][..] } else { &[3, 1] });
        assert_eq!(members[half.rank()], world.rank());
        // The members now differ in which ids they have in use.
        let extra = (world.rank() % 2 == 0).then(|| half.duplicate()).transpose()?;
        let copy = world.duplicate()?;
        assert_eq!(copy.all_gather(&[copy.context()])?, [copy.context(); 5]);
        let channels: Vec<_> = [world.clone(), half, copy].into_iter().chain(extra).collect();
        for channel in &channels {
            channel.send((channel.rank() + 1) % channel.size(), 1, &[channel.context()])?;
        }
        for channel in channels.iter().rev() {
            let (got, status) = channel.recv_vec::<u32>(Any, Any)?;
            assert_eq!((got[0], (status.source() + 1) % channel.size()), (channel.context(), channel.rank()));
        }
        Ok(())
    });
}

#[test]
fn ids_run_out_alike_and_a_freed_one_comes_back_clean() {
    let [_, tcp] = jobs(2);
    for job in jobs(2).into_iter().chain([tcp.env("OFI_MTL_MATCHING", "provider")]) {
        job.run(|| {
            let endpoint = Endpoint::join()?;
            let world = endpoint.world();
            let peer = 1 - world.rank();
            let old = world.duplicate()?;
            let mut made = 2;
            let error = loop {
                match world.duplicate() {
                    Ok(_) => made += 1,
                    Err(error) => break error,
                }
            };
            assert_eq!((error.kind(), made), (Limit, 4096));
            assert!(error.to_string().contains("too many"), "{error}");

            let (context, stale) = (old.context(), old.clone());
            old.send(peer, 1, b"left behind")?;
            let (unreceived, unmatched) = (old.isend(peer, 1, pattern(LARGE)), old.irecv_vec::<u8>(Any, 2));
            old.free()?;
            unreceived.wait().0?;
            let new = world.duplicate()?;
            assert_eq!(new.context(), context);
            assert_eq!(kind(stale.send(peer, 2, b"stale")), Some(InvalidArgument));
            new.send(peer, 2, b"fresh")?;
            assert_eq!(kind(unmatched.wait().0), Some(Cancelled));
            assert_eq!(new.recv_vec::<u8>(Any, Any)?.0, b"fresh");
            assert!(new.try_probe(Any, Any)?.is_none());
            assert_eq!(kind(world.clone().free()), Some(InvalidArgument));
            Ok(world.barrier()?)
        });
    }
}
