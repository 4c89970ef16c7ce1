//! Tagged messages with MPI's matching rules, over libfabric and shared memory.

mod buffer;
mod config;
mod engine;
mod error;
pub mod launch;
mod link;
mod log;
mod matching;
mod protocol;
mod setup;
mod status;
pub mod testing;
mod transport;
mod wire;

pub use config::{Config, LayoutChoice, Matching, RailChoice, Rendezvous};
pub use engine::{Counters, Directory, Limits, Path, PeerName, PeerState, Snapshot};
pub use error::{Error, ErrorKind, Result};
pub use log::LogLevel;
pub use setup::{Place, Setup};
pub use status::Status;
pub use transport::fabric::{ProviderInfo, Survey, survey};
