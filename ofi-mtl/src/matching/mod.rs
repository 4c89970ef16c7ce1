//! Who receives which message: the host's own queues, or the provider's.

mod key;
pub(crate) mod provider;
mod queue;
pub(crate) mod unexpected;

pub(crate) use key::Key;
pub(crate) use queue::Posted;
