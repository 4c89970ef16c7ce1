//! Shows a message, a synchronous send, a rendezvous and a cancel, and proves each. `scripts/demo` runs it.
//!
//! ```text
//! cargo build -p ofi-mtl-cli --bins --example tour
//! target/debug/ofi-mtl run -n 2 -- target/debug/examples/tour
//! ```

use std::time::Duration;

use ofi_mtl::{Any, Channel, Endpoint, ErrorKind};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const GREETING: i32 = 7;
const STANDARD: i32 = 8;
const SYNCHRONOUS: i32 = 9;
const LARGE: i32 = 10;
const LATE: i32 = 11;
const LARGE_WORDS: u64 = 1 << 20;

fn main() -> Result {
    let endpoint = Endpoint::join()?;
    ensure(endpoint.size() == 2, "the tour needs two ranks; start it with `ofi-mtl run -n 2`")?;
    let world = endpoint.world();
    // Rank 0 tells the story, and rank 1 plays its part in silence.
    if world.rank() == 0 {
        println!("path:        {}", endpoint.setup());
        message(&world)?;
        synchronous_send(&world)?;
        rendezvous(&endpoint)?;
        cancel(&world)?;
    } else {
        play_along(&world)?;
    }
    Ok(endpoint.close()?)
}

fn ensure(holds: bool, otherwise: &str) -> Result {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn message(world: &Channel) -> Result {
    let (text, status) = world.recv_vec::<u8>(Any, Any)?;
    ensure(text == b"hello" && status.tag() == GREETING, "the greeting came out wrong")?;
    let (source, tag, bytes) = (status.source(), status.tag(), status.bytes());
    println!("message:     a wildcard receive got \"hello\": source {source}, tag {tag}, {bytes} bytes");
    Ok(())
}

fn synchronous_send(world: &Channel) -> Result {
    const PAUSE: Duration = Duration::from_millis(300);
    // Rank 1 posts no receive before the barrier.
    world.send(1, STANDARD, b"no hurry")?;
    let mut request = world.issend(1, SYNCHRONOUS, b"sign here");
    ensure(!request.wait_timeout(PAUSE), "a synchronous send finished before its receive")?;
    world.barrier()?;
    let status = request.wait().0?;
    println!(
        "synchronous: with no receive posted, a standard send finished; this one was pending after {PAUSE:?}"
    );
    println!("             and finished, with {} bytes, once rank 1 received", status.bytes());
    Ok(())
}

fn rendezvous(endpoint: &Endpoint) -> Result {
    let (world, words) = (endpoint.world(), Vec::from_iter(0..LARGE_WORDS));
    let before = endpoint.counters().rendezvous_sends;
    world.send(1, LARGE, &words)?;
    let after = endpoint.counters().rendezvous_sends;
    ensure(after == before + 1, "a large message went without a rendezvous")?;
    let mut correct = [0u64];
    world.recv(1, LARGE, &mut correct)?;
    ensure(correct == [LARGE_WORDS], "the large message came out wrong")?;
    let (mebibytes, limit) = (size_of_val(&words[..]) >> 20, endpoint.limits().eager_limit >> 10);
    println!(
        "rendezvous:  {mebibytes} MiB is past the eager limit of {limit} KiB, so it waited for its receive"
    );
    println!(
        "             (rendezvous_sends: {before} -> {after}); rank 1 found all {LARGE_WORDS} words correct"
    );
    Ok(())
}

fn cancel(world: &Channel) -> Result {
    let mut request = world.irecv(1, LATE, vec![0u8; 4]);
    request.cancel();
    let (result, mut buffer) = request.wait();
    let kind = result.err().ok_or("a receive matched before its message was sent")?.kind();
    ensure(kind == ErrorKind::Cancelled && buffer == [0; 4], "the cancel did not take effect")?;
    // Only now does rank 1 send what that receive would have matched.
    world.barrier()?;
    world.recv(1, LATE, &mut buffer)?;
    ensure(buffer == b"late", "the message after the cancel came out wrong")?;
    println!("cancel:      a pending receive ended as {kind:?}, with its buffer untouched;");
    println!("             the message that it would have matched went to the next receive");
    Ok(())
}

fn play_along(world: &Channel) -> Result {
    world.send(0, GREETING, b"hello")?;

    world.barrier()?;
    ensure(world.recv_vec::<u8>(0, STANDARD)?.0 == b"no hurry", "the standard send came out wrong")?;
    ensure(world.recv_vec::<u8>(0, SYNCHRONOUS)?.0 == b"sign here", "the synchronous send came out wrong")?;

    let (words, _) = world.recv_vec::<u64>(0, LARGE)?;
    let correct = words.into_iter().zip(0..).filter(|(word, place)| word == place).count();
    world.send(0, LARGE, &[correct as u64])?;

    world.barrier()?;
    Ok(world.send(0, LATE, b"late")?)
}
