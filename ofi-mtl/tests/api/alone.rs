//! A lone thread's waits for itself.

use ofi_mtl::{Any, ErrorKind};

use crate::{LARGE, kind, on_each_path, pattern};

const REFUSED: Option<ErrorKind> = Some(ErrorKind::InvalidArgument);

#[test]
fn a_receive_that_only_its_caller_could_serve_fails_and_loses_nothing() {
    on_each_path(1, |world| {
        let error = world.recv(Any, 7, &mut [0u8]).unwrap_err();
        assert!(error.to_string().contains("ofi-mtl run -n"), "{error}");
        assert_eq!(kind(world.probe(0, 7)), REFUSED);
        assert_eq!(kind(world.recv_vec::<u8>(0, Any)), REFUSED);

        let sending = world.issend(0, 7, pattern(LARGE));
        let mut arrived = vec![0; LARGE];
        world.recv(0, 7, &mut arrived)?;
        assert!(arrived == pattern(LARGE));
        sending.wait().0?;
        Ok(())
    });
}

#[test]
fn a_scope_that_only_its_caller_could_end_fails_once_the_rest_is_done() {
    on_each_path(2, |world| {
        let (me, other, mut theirs) = (world.rank(), 1 - world.rank(), [9usize]);
        let mine = [me];
        let ended = world.scope(|s| {
            s.ssend(me, 1, b"mine")?;
            s.recv(other, 2, &mut theirs)?;
            std::thread::sleep(std::time::Duration::from_millis(300) * me as u32);
            s.send(other, 2, &mine)?;
            Ok(())
        });
        assert_eq!((kind(ended), theirs), (REFUSED, [other]));
        assert_eq!(world.recv_vec::<u8>(me, 1)?.0, b"mine");

        let mut late = [0u8];
        world.scope(|s| {
            let ticket = s.recv(me, 3, &mut late)?;
            assert_eq!(kind(s.wait(ticket)), REFUSED);
            s.ssend(me, 3, &[5u8]).map(drop)
        })?;
        assert_eq!(late, [5]);
        Ok(world.barrier()?)
    });
}
