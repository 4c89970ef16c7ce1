use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::{Outcome, rank, ranks};

fn panic_message(call: impl FnOnce()) -> String {
    *catch_unwind(AssertUnwindSafe(call)).expect_err("a panic").downcast().expect("a message")
}

fn hang() -> Outcome {
    std::thread::sleep(Duration::from_secs(60));
    Ok(())
}

#[test]
fn each_job_of_a_loop_runs_its_own_body_and_sees_the_earlier_reports() {
    let mut words = "start".to_owned();
    for round in 0..3 {
        ranks(1).run(|| Ok(()));
        let report = ranks(2).env("ROUND", round.to_string()).report(|| {
            print!("{words} {round}={}", std::env::var("ROUND")?);
            Ok(())
        });
        words = String::from_utf8(report.ranks()[1].stdout.clone()).unwrap();
    }
    assert_eq!(words, "start 0=0 1=1 2=2");
}

#[test]
fn a_failure_names_the_rank_and_quotes_it() {
    let body = || if rank() == Some(1) { Err("the wrong byte".into()) } else { hang() };
    let message = panic_message(|| ranks(3).run(body));
    assert!(message.starts_with("rank 1 exited with status 1; ended the 2 ranks"), "{message}");
    assert!(message.contains("[rank 1] Error: the wrong byte"), "{message}");
}

#[test]
fn survivors_keep_going() {
    let report = ranks(2).keep_going().report(|| {
        assert_eq!(rank(), Some(0));
        std::thread::sleep(Duration::from_millis(700));
        Ok(())
    });
    let codes: Vec<_> = report.ranks().iter().map(|rank| rank.status.code()).collect();
    assert_eq!((codes, report.first_failure()), (vec![Some(0), Some(101)], Some(1)));
}

#[test]
fn a_hang_ends_at_the_time_limit() {
    let report = ranks(2).timeout(Duration::from_millis(200)).report(hang);
    assert!(report.timed_out() && !report.success() && report.first_failure().is_none());
    assert_eq!(report.ranks()[0].status.signal(), Some(libc::SIGTERM));
}

#[test]
fn a_rank_that_finds_no_test_does_not_pass() {
    let skipping = ranks(1).wrap(|_| vec!["sh", "-c", r#"exec "$0" --exact no-such-test"#]);
    let message = panic_message(|| skipping.run(|| Ok(())));
    assert!(message.contains("without running the body"), "{message}");
}
