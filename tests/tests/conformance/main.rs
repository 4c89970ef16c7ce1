//! Point-to-point conformance: one body of cases on every path, the hazards, and start-up.

mod body;
mod cases;
mod paths;
