//! A progress bar that also works through a launcher's pipes.
//!
//! A launcher may pass on the bar and the results in either order. So the bar leaves the cursor at the
//! start of its line, and is narrower than a line of results, which simply covers it.

use std::io::{self, IsTerminal, Write};

const WIDTH: usize = 24;
const CLEAR_TO_END: &str = "\x1b[K";

pub(super) struct Progress {
    steps: usize,
    is_shown: bool,
}

impl Progress {
    pub(super) fn new(steps: usize, rank: usize) -> Self {
        let variable = |name| std::env::var_os(name).unwrap_or_default();
        // `ofi-mtl run` says whether its own standard error is a terminal.
        let on_terminal = io::stderr().is_terminal() || variable("OFI_MTL_TERMINAL") == "1";
        Self { steps, is_shown: rank == 0 && on_terminal && variable("TERM") != "dumb" }
    }

    pub(super) fn show(&self, done: usize, doing: impl std::fmt::Display) {
        let filled = "#".repeat(WIDTH * done / self.steps);
        self.draw(&format!("[{filled:.<WIDTH$}] {done}/{} {doing}", self.steps));
    }

    fn draw(&self, line: &str) {
        if self.is_shown {
            let _ = io::stderr().write_all(format!("{line}{CLEAR_TO_END}\r").as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.draw("");
    }
}
