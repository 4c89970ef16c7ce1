//! The programs that the scripts in this folder run. The README has the commands.

mod bare;
mod matching;
mod ping_pong;
#[path = "../../cli/src/bench/rounds.rs"]
mod rounds;
mod startup;
mod workloads;

use std::process::ExitCode;

use clap::Parser;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Measurements of ofi-mtl's costs, and of how they grow
#[derive(Parser)]
enum Program {
    /// The 8-byte latency of fi_tinject and fi_trecv alone, as two ranks
    Bare {
        /// Make this many round trips, untimed
        trips: Option<u64>,
    },
    /// The 8-byte latency between ranks 0 and 1, while any others are idle
    PingPong {
        /// Make this many round trips, untimed
        trips: Option<u64>,
    },
    /// Pass this many messages between two endpoints in one thread, untimed
    Workload { workload: workloads::Workload, messages: usize },
    /// The time per message with this many receives or messages waiting, in one process
    Matching {
        #[arg(value_parser = clap::value_parser!(i32).range(1..))]
        depth: i32,
    },
    /// The time to join and the resident memory, as the ranks of a job
    Startup,
}

fn main() -> ExitCode {
    let outcome = match Program::parse() {
        Program::Bare { trips } => bare::main(trips),
        Program::PingPong { trips } => ping_pong::main(trips),
        Program::Workload { workload, messages } => workloads::main(workload, messages),
        Program::Matching { depth } => matching::main(depth),
        Program::Startup => startup::main(),
    };
    if let Err(error) = &outcome {
        eprintln!("ofi-mtl-benches: {error}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}

#[inline]
fn expect(got: u64, wanted: u64) -> Result {
    if got == wanted { Ok(()) } else { Err(format!("a message held {got} instead of {wanted}").into()) }
}
