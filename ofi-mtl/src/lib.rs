//! Tagged messages with MPI's matching rules, over libfabric and shared memory.

mod buffer;
mod config;
mod error;
pub mod launch;
mod log;
mod status;
pub mod testing;
mod transport;

pub use config::{Config, LayoutChoice, Matching, RailChoice, Rendezvous};
pub use error::{Error, ErrorKind, Result};
pub use log::LogLevel;
pub use status::Status;
pub use transport::fabric::{ProviderInfo, Survey, survey};
