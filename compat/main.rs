//! Other people's clients and tests, run against the proxy by `./dev compat`.

#[path = "../proto-tests/harness/mod.rs"]
mod harness;

mod clients;
mod django;
mod tcl;
