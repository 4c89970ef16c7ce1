//! Rank 0 hands out tasks, and gives a dead worker's task to another. The last rank is killed in the
//! middle of its first task, and every answer must still be right. The launcher reports that rank's
//! death, so the job's exit status is 137.
//!
//!     cargo build --release --example master_workers
//!     ofi-mtl run -n 4 --keep-going -- target/release/examples/master_workers

use std::collections::HashMap;
use std::process::{self, Command};

use ofi_mtl::{Any, Channel, Endpoint, ErrorKind, RequestSet};

const TASKS: u64 = 100;
const TASK: i32 = 0;
const ANSWER: i32 = 1;
const STOP: i32 = 2;

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn master(world: &Channel) -> Outcome {
    let mut tasks: Vec<u64> = (0..TASKS).collect();
    let mut idle: Vec<usize> = (1..world.size()).collect();
    // One receive per worker, since one from `Any` would outlast a worker's death.
    let (mut answers, mut assigned) = (RequestSet::new(), HashMap::new());
    let (mut done, mut lost) = (0, 0);
    while done < TASKS {
        while let (Some(&worker), Some(&task)) = (idle.last(), tasks.last()) {
            idle.pop();
            tasks.pop();
            // If the worker is dead already, the receive says so too.
            world
                .send(worker, TASK, &[task])
                .or_else(|error| if is_loss(&error) { Ok(()) } else { Err(error) })?;
            assigned.insert(answers.push(world.irecv(worker, ANSWER, vec![0u64])), (worker, task));
        }
        let (key, result, answer) = answers.wait_any().ok_or("no worker is left; start at least 3 ranks")?;
        let (worker, task) = assigned[&key];
        match result {
            Ok(_) if answer == [task * (task + 1) / 2] => {
                done += 1;
                idle.push(worker);
            }
            Ok(_) => return Err(format!("rank {worker} answered task {task} with {answer:?}").into()),
            Err(error) if is_loss(&error) => {
                println!("task {task} goes to another worker: {error}");
                lost += 1;
                tasks.push(task);
            }
            Err(error) => return Err(error.into()),
        }
    }
    for worker in idle {
        world.send::<u8>(worker, STOP, &[])?;
    }
    println!("all {TASKS} answers are right; workers lost: {lost}");
    Ok(())
}

fn is_loss(error: &ofi_mtl::Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerDied | ErrorKind::PeerClosed | ErrorKind::Unreachable)
}

fn worker(world: &Channel) -> Outcome {
    let mut task = [0u64];
    while world.recv(0, Any, &mut task)?.tag() == TASK {
        if world.rank() == world.size() - 1 {
            Command::new("sh").args(["-c", &format!("kill -KILL {}", process::id())]).status()?;
        }
        world.send(0, ANSWER, &[(0..=task[0]).sum::<u64>()])?;
    }
    Ok(())
}

fn main() -> Outcome {
    let endpoint = Endpoint::join()?;
    let world = endpoint.world();
    if world.rank() == 0 { master(&world) } else { worker(&world) }?;
    Ok(endpoint.close()?)
}
