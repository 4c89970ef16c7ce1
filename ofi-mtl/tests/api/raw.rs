use std::ptr::null;

use ofi_mtl::Endpoint;
use ofi_mtl::ErrorKind::{Cancelled, InvalidArgument};
use ofi_mtl::raw::{self, Handle, SendMode};

use crate::{BRIEF, LARGE, jobs, kind, pattern};

#[test]
fn each_cookie_is_reported_once() {
    for job in jobs(2) {
        job.run(|| {
            let (data, mut buffer) = (pattern(LARGE), vec![0u8; LARGE]);
            let endpoint = Endpoint::join()?;
            let (world, peer) = (endpoint.world(), 1 - endpoint.rank());
            // SAFETY: the buffers outlive the endpoint, and are left alone until both are reported.
            let (send, receive) = unsafe {
                let send =
                    raw::start_send(&world, peer, 1, data.as_ptr(), LARGE, SendMode::Standard, Some(0))?;
                let message = world.claim(peer, 1)?;
                (send.unwrap(), raw::start_recv_message(message, buffer.as_mut_ptr(), LARGE, Some(u64::MAX))?)
            };
            let mut reports = Vec::new();
            while reports.len() < 2 && raw::wait_finished(&endpoint, None) {
                let finished = raw::next_finished(&endpoint).unwrap();
                reports.push((finished.cookie, finished.handle, finished.result?.bytes()));
            }
            reports.sort_by_key(|report| report.0);
            assert_eq!(reports, [(0, send, LARGE), (u64::MAX, receive, LARGE)]);
            assert!(buffer == data && !raw::wait_finished(&endpoint, Some(BRIEF)));
            Ok(endpoint.close()?)
        });
    }
}

#[test]
fn a_stale_handle_never_names_the_next_request() {
    for job in jobs(1) {
        job.run(|| {
            let endpoint = Endpoint::join()?;
            let world = endpoint.world();
            // SAFETY: there are no bytes.
            let post = || unsafe { raw::start_recv(&world, None, None, std::ptr::null_mut(), 0, Some(1)) };
            let (cancelled, detached) = (post()?, post()?);
            assert!(raw::cancel(&endpoint, cancelled) && raw::detach(&endpoint, detached));
            assert_eq!(raw::wait(&endpoint, cancelled, None).map(kind), Some(Some(Cancelled)));
            let live = post()?;
            for stale in
                [cancelled, detached, Handle::from_bits(0), Handle::from_bits(live.to_bits() + (1 << 32))]
            {
                assert!(!raw::cancel(&endpoint, stale) && !raw::detach(&endpoint, stale));
                assert_eq!(raw::test(&endpoint, stale).map(kind), Some(Some(InvalidArgument)));
            }
            assert!(
                raw::wait(&endpoint, live, Some(BRIEF)).is_none() && raw::next_finished(&endpoint).is_none()
            );
            // SAFETY: a null pointer is refused, or has no bytes.
            let send = |len| unsafe { raw::send(&world, 0, 5, null(), len, SendMode::Synchronous) };
            assert_eq!([send(1), send(0)].map(kind), [Some(InvalidArgument), None]);
            assert_eq!(raw::wait(&endpoint, Handle::from_bits(live.to_bits()), None).unwrap()?.tag(), 5);
            assert!(raw::next_finished(&endpoint).is_none());
            Ok(endpoint.close()?)
        });
    }
}
