//! Batches of numbers flow round the ranks on tokio, and each rank adds its own number to them. Rank 0
//! feeds the pipeline in one task and checks its output in another. Synchronous sends and a bounded
//! queue keep a fast stage from running ahead of a slow one.
//!
//!     cargo build --release --example async_pipeline
//!     ofi-mtl run -n 4 --no-pin -- target/release/examples/async_pipeline

use std::time::Duration;

use ofi_mtl::{Channel, Config, Endpoint, RequestSet, Shared};
use tokio::sync::mpsc;

const BATCHES: u64 = 100;
const IN_FLIGHT: usize = 4;
const BATCH: i32 = 0;

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// They grow from one number to well past the eager limit. An empty batch ends the stream.
fn batch(index: u64) -> Vec<u64> {
    (index..=index * 200).collect()
}

/// Sends what comes through the queue to the next rank.
async fn send_on(world: Channel<Shared>, mut queue: mpsc::Receiver<Vec<u64>>) -> Outcome {
    let (next, mut sends) = ((world.rank() + 1) % world.size(), RequestSet::new());
    while let Some(numbers) = queue.recv().await {
        sends.push(world.issend(next, BATCH, numbers));
        if sends.len() == IN_FLIGHT {
            sends.any().await.expect("the set is full").1?;
        }
    }
    sends.push(world.isend(next, BATCH, Vec::new()));
    for (result, _) in sends.all().await {
        result?;
    }
    Ok(())
}

/// The previous rank's next batch, or `None` at the end.
async fn receive(world: &Channel<Shared>) -> ofi_mtl::Result<Option<Vec<u64>>> {
    let previous = (world.rank() + world.size() - 1) % world.size();
    let mut request = world.irecv_vec(previous, BATCH);
    loop {
        // The timeout only borrows the request, so no batch is lost to it.
        match tokio::time::timeout(Duration::from_secs(5), &mut request).await {
            Ok((result, numbers)) => return result.map(|status| (status.bytes() > 0).then_some(numbers)),
            Err(_) => eprintln!("rank {} is waiting for rank {previous}", world.rank()),
        }
    }
}

async fn feed(queue: mpsc::Sender<Vec<u64>>) -> Outcome {
    for index in 0..BATCHES {
        queue.send(batch(index)).await?;
    }
    Ok(())
}

async fn transform(world: Channel<Shared>, queue: mpsc::Sender<Vec<u64>>) -> Outcome {
    while let Some(mut numbers) = receive(&world).await? {
        numbers.iter_mut().for_each(|number| *number += world.rank() as u64);
        queue.send(numbers).await?;
    }
    Ok(())
}

async fn check(world: &Channel<Shared>) -> Outcome {
    let added = (0..world.size() as u64).sum::<u64>();
    for index in 0..=BATCHES {
        let wanted = (index < BATCHES).then(|| batch(index).iter().map(|number| number + added).collect());
        if receive(world).await? != wanted {
            return Err(format!("batch {index} came back wrong").into());
        }
    }
    println!("{BATCHES} batches passed through {} ranks, in order and intact", world.size());
    Ok(())
}

async fn stage(world: Channel<Shared>) -> Outcome {
    let (queue, queued) = mpsc::channel(IN_FLIGHT);
    let sender = tokio::spawn(send_on(world.clone(), queued));
    if world.rank() == 0 {
        let feeder = tokio::spawn(feed(queue));
        check(&world).await?;
        feeder.await??;
    } else {
        transform(world, queue).await?;
    }
    sender.await?
}

fn main() -> Outcome {
    // Joining and closing block, so they stay outside the runtime.
    let endpoint = Endpoint::join_shared(&Config::from_env()?)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build()?;
    runtime.block_on(stage(endpoint.world()))?;
    Ok(endpoint.close()?)
}
