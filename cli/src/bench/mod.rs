//! `ofi-mtl bench`

mod figures;
mod pair;
mod payload;
mod timing;
mod windows;

use std::io::{self, Write};
use std::process::ExitCode;

use ofi_mtl::Endpoint;

use self::pair::{MOST_BYTES, Pair};
use crate::Outcome;

const DETAILS: &str = "\
Each figure is the median of five rounds, and its payloads are checked. A latency is half a round trip.

Examples:
  ofi-mtl run -n 2 -- ofi-mtl bench
  FI_PROVIDER=tcp ofi-mtl run -n 2 -- ofi-mtl bench latency rate";

/// Measure latency, message rate and bandwidth, as the two ranks of a job
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub(crate) struct Args {
    /// Measure only the figures whose names start like this
    #[arg(value_name = "FIGURE-PREFIX", value_parser = figures::parse_prefix)]
    prefixes: Vec<String>,
}

pub(crate) fn main(args: Args) -> Outcome {
    let endpoint = Endpoint::join()?;
    let mut pair = Pair::new(endpoint.world(), MOST_BYTES)?;
    for figure in figures::chosen(&args.prefixes) {
        let value = figure.measure(&mut pair)?;
        if pair.rank == 0 {
            writeln!(io::stdout(), "{} {value:.3} {}", figure.name, figure.unit.symbol())?;
        }
    }
    endpoint.close()?;
    Ok(ExitCode::SUCCESS)
}
