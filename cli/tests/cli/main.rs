//! The `ofi-mtl` command as a user runs it, with a module per subject.

mod run;
mod support;
mod tag;
mod usage;
