//! Tagged messages with MPI's matching rules, over libfabric and shared memory.

mod buffer;
mod error;
mod log;
mod status;
mod transport;

pub use error::{Error, ErrorKind, Result};
pub use log::LogLevel;
pub use status::Status;
