use std::thread;

use ofi_mtl::{Channel, Endpoint, Message, Request, RequestSet, Shared};

use crate::{BRIEF, LARGE, pattern, shared_on_each_path};

const _: fn() = || {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Endpoint<Shared>, Channel<Shared>, Message<Shared>)>();
    is_shareable::<(Request<Vec<u8>, Shared>, RequestSet<Vec<u8>, Shared>)>();
};

fn in_threads(count: usize, body: impl Fn(usize) -> ofi_mtl::Result<()> + Sync) -> ofi_mtl::Result<()> {
    let body = &body;
    thread::scope(|threads| {
        let all: Vec<_> = (0..count).map(|index| threads.spawn(move || body(index))).collect();
        all.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
fn threads_hold_separate_conversations() {
    shared_on_each_path(2, |world| {
        Ok(in_threads(3, |index| {
            let (tag, peer) = (index as i32, 1 - world.rank());
            for turn in 0..60 {
                let data = pattern(if turn % 29 == 0 { LARGE } else { turn + index });
                if turn % 2 == world.rank() {
                    world.ssend(peer, tag, &data)?;
                } else {
                    assert!(world.recv_vec::<u8>(peer, tag)?.0 == data);
                }
            }
            Ok(())
        })?)
    });
}

#[test]
fn a_sleeping_thread_holds_no_lock_and_is_woken_by_another() {
    shared_on_each_path(1, |world| {
        Ok(in_threads(2, |index| {
            if index == 0 {
                return world.ssend(0, 1, b"taken late");
            }
            thread::sleep(BRIEF);
            assert_eq!(world.recv_vec::<u8>(0, 1)?.0, b"taken late");
            Ok(())
        })?)
    });
}

#[test]
fn threads_that_duplicate_at_once_get_different_contexts() {
    shared_on_each_path(2, |world| {
        let parents = [world.duplicate()?, world.duplicate()?];
        let contexts = std::sync::Mutex::new(std::collections::HashSet::new());
        Ok(in_threads(2, |index| {
            for _ in 0..30 {
                let child = parents[index].duplicate()?;
                assert!(contexts.lock().unwrap().insert(child.context()));
                assert_eq!(child.all_gather(&[child.context()])?, [child.context(); 2]);
            }
            Ok(())
        })?)
    });
}
