//! `ofi-mtl completions`

use std::io::{self, Write};
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, Outcome};

const EXAMPLES: &str = "\
Examples:
  source <(ofi-mtl completions bash)
  ofi-mtl completions fish > ~/.config/fish/completions/ofi-mtl.fish";

/// Print a script that completes this command in a shell
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(crate) fn main(args: Args) -> Outcome {
    // Written to memory first, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "ofi-mtl", &mut script);
    // For bash, clap_complete 4.6 spells a hyphenated name in two ways, and then no option completes.
    let script = String::from_utf8(script)?.replace("ofi__subcmd__mtl", "ofi__mtl");
    io::stdout().write_all(script.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
