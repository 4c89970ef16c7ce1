use std::thread::sleep;
use std::time::Duration;

use ofi_mtl::testing::Outcome;
use ofi_mtl::{Channel, Endpoint, Mode};

use crate::futures::block_on;
use crate::{jobs, on_each_path, shared_on_each_path};

const WAIT: Duration = Duration::from_millis(1500);

fn cpu_time() -> Duration {
    // SAFETY: all zeros is a valid `rusage`, and the call only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        usage
    };
    let time = |value: libc::timeval| Duration::new(value.tv_sec as u64, value.tv_usec as u32 * 1000);
    time(usage.ru_utime) + time(usage.ru_stime)
}

fn waits_cheaply<M: Mode>(world: &Channel<M>, receive: impl Fn() -> Outcome) -> Outcome {
    world.barrier()?;
    if world.rank() == 1 {
        sleep(WAIT);
        return Ok(world.send(0, 1, b"late")?);
    }
    let before = cpu_time();
    receive()?;
    let used = cpu_time() - before;
    println!("used {used:?} in {WAIT:?}");
    // The aim is 1%. The margin is for a loaded machine and an unoptimised build.
    assert!(used < WAIT / 50);
    Ok(())
}

#[test]
fn a_blocked_rank_sleeps() {
    on_each_path(2, |world| waits_cheaply(world, || Ok(world.recv(1, 1, &mut [0u8; 4]).map(drop)?)));
}

#[test]
fn an_awaiting_rank_sleeps() {
    on_each_path(2, |world| {
        waits_cheaply(world, || Ok(block_on(world.irecv_vec::<u8>(1, 1)).0.map(drop)?))
    });
}

#[test]
fn blocked_threads_do_not_keep_each_other_awake() {
    shared_on_each_path(2, |world| {
        waits_cheaply(world, || {
            std::thread::scope(|threads| {
                let probes = [(); 2].map(|()| threads.spawn(|| world.probe(1, 1)));
                probes.into_iter().try_for_each(|probe| probe.join().unwrap().map(drop))
            })?;
            Ok(world.recv_vec::<u8>(1, 1).map(drop)?)
        })
    });
}

#[test]
fn a_long_wait_reports_once_if_asked() {
    for job in jobs(1) {
        let report = job.env("OFI_MTL_REPORT_AFTER", "20ms").report(|| {
            let endpoint = Endpoint::join()?;
            assert!(!endpoint.world().irecv_vec::<u8>(0, 4711).wait_timeout(Duration::from_millis(200)));
            Ok(())
        });
        let text = String::from_utf8_lossy(&report.ranks()[0].stderr);
        assert!(report.success() && text.contains("4711"), "{text}");
        assert_eq!(text.matches("4711").count(), 1, "{text}");
    }
}
