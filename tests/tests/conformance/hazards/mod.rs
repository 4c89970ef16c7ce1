//! Situations that have hurt other MPI and fabric libraries, each with the outcome to demand.
//!
//! The numbers that are missing here are tested beside the API (5), the ring (16 and 17), and in the
//! suites for faults and windows.

mod lifetime;
mod matching;
mod providers;
mod shared_memory;

use ofi_mtl_tests::Route;

use crate::body::{Case, Job, assert_success, errors, ranks};

fn on_main_routes(cases: &[Case]) {
    Route::main().iter().for_each(|route| crate::body::conform(route, cases));
}

/// Runs the cases on a faked route, and demands that the fake provider's `fault` did strike.
#[track_caller]
fn conform_despite(fault: &str, route: &Route, cases: &[Case]) {
    let report = ranks(route, 3).report(|| Job::new(route.join_on_one_host()?).run(cases));
    assert_success(&report);
    assert!(
        (0..3).any(|rank| errors(&report, rank).contains(&format!("fired {fault}"))),
        "no {fault} on {route}"
    );
}
