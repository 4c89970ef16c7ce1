//! The `ofi-mtl` command. Each subcommand is a module with its `Args` and a `main`.

mod bench;
mod check;
mod completions;
mod info;
mod run;
mod size;
mod tag;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// An error that is printed, and makes the exit status 1.
type Failure = Box<dyn std::error::Error>;
/// How a subcommand ends.
type Outcome = Result<ExitCode, Failure>;

const EXAMPLES: &str = "\
Examples:
  ofi-mtl run -n 4 -- ./solver --steps 100    start four ranks on this host
  ofi-mtl info                                see what a job would use
  ofi-mtl run -n 3 -- ofi-mtl check           verify it with random traffic
  ofi-mtl run -n 2 -- ofi-mtl bench           measure it
  ofi-mtl tag match --receive 0,any,7 --send 0,3,7";

/// Tagged messages with MPI's matching rules, over libfabric and shared memory
#[derive(Parser)]
#[command(name = "ofi-mtl", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Info(info::Args),
    Check(check::Args),
    Bench(bench::Args),
    Tag(tag::Args),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::main(args),
        Command::Info(args) => info::main(args),
        Command::Check(args) => check::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Tag(args) => tag::main(args),
        Command::Completions(args) => completions::main(args),
    };
    outcome.unwrap_or_else(|error| {
        // A reader that has seen enough, such as `head`, is no news.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            complain(error);
        }
        ExitCode::FAILURE
    })
}

/// Writes one whole line to standard error, which may be closed.
fn complain(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("ofi-mtl: {message}\n").as_bytes());
}
