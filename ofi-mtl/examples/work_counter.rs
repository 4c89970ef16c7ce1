//! The ranks count primes, drawing their next range from a counter in rank 0's window. Nobody hands
//! out work, so rank 0 does its share too. The total is checked against a sieve.
//!
//!     cargo build --release --example work_counter
//!     ofi-mtl run -n 4 -- target/release/examples/work_counter

use ofi_mtl::Endpoint;
use ofi_mtl::window::{Lock, Operation};

const TASKS: u64 = 200;
const NUMBERS_PER_TASK: u64 = 1000;

/// Offsets in rank 0's part: the next task, and then the tasks done and the primes found.
const NEXT: usize = 0;
const TOTALS: usize = 8;

fn is_prime(number: u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

fn sieve(limit: usize) -> u64 {
    let (mut is_composite, mut primes) = (vec![false; limit], 0);
    for number in 2..limit {
        if !is_composite[number] {
            primes += 1;
            (number..limit).step_by(number).for_each(|multiple| is_composite[multiple] = true);
        }
    }
    primes
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let endpoint = Endpoint::join()?;
    let world = endpoint.world();
    let window = world.window(if world.rank() == 0 { 24 } else { 0 })?;

    // An atomic operation needs only a shared lock.
    let draw = || window.lock(0, Lock::Shared, |epoch| epoch.fetch_and_op(0, NEXT, 1u64, Operation::Sum));
    let (mut tasks, mut primes) = (0, 0);
    while let task @ 0..TASKS = draw()? {
        let numbers = task * NUMBERS_PER_TASK..(task + 1) * NUMBERS_PER_TASK;
        primes += numbers.filter(|&number| is_prime(number)).count() as u64;
        tasks += 1;
    }

    // Reading, changing and writing back needs an exclusive one.
    window.lock(0, Lock::Exclusive, |epoch| {
        let mut totals = [0u64; 2];
        epoch.scope(|scope| scope.get(0, TOTALS, &mut totals))?;
        totals = [totals[0] + tasks, totals[1] + primes];
        epoch.scope(|scope| scope.put(0, TOTALS, &totals))
    })?;
    world.barrier()?;

    if world.rank() == 0 {
        let (limit, mut totals) = (TASKS * NUMBERS_PER_TASK, [0u64; 2]);
        window.read(TOTALS, &mut totals)?;
        let wanted = [TASKS, sieve(limit as usize)];
        if totals != wanted {
            return Err(format!("the tasks and primes add up to {totals:?} instead of {wanted:?}").into());
        }
        println!(
            "{} ranks did {TASKS} tasks, and found the {} primes below {limit}",
            world.size(),
            totals[1]
        );
    }
    window.free()?;
    Ok(endpoint.close()?)
}
