//! The traits that users' code relies on.

use std::io;

use ofi_mtl::*;

#[test]
fn an_error_passes_through_io_error_unchanged() {
    let error = "both".parse::<Matching>().unwrap_err();
    let converted = io::Error::from(error.clone());
    assert_eq!((converted.kind(), converted.to_string()), (io::ErrorKind::InvalidInput, error.to_string()));
    assert_eq!(converted.downcast::<Error>().unwrap().kind(), ErrorKind::Config);
}

/// The compiler is the judge of these.
const _: fn(RequestSet<Vec<u8>, Shared>) = |mut set| {
    fn is_shareable<T: Send + Sync + std::fmt::Debug + 'static>() {}
    fn is_send(_: impl Send) {}
    is_shareable::<(Error, Status, Config, Setup, Limits, Counters, Snapshot, Survey, launch::Report)>();
    is_shareable::<(Endpoint<Shared>, Channel<Shared>, Message<Shared>, Request<Vec<u8>, Shared>)>();
    is_send(set.any());
    is_send(set.all());
};
