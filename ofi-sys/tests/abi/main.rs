//! The bindings against libfabric's headers, and the loader against the library.

mod layout;
mod loading;

#[cfg(feature = "regenerate")]
mod regenerate;

#[cfg(not(feature = "regenerate"))]
#[test]
#[ignore = "needs --features regenerate, libclang and libfabric 1.17's headers"]
fn bindings_match_the_headers() {}
