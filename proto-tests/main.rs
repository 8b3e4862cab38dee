//! Black-box tests: the real binary against private Postgres and Redis servers.

mod harness;
mod pair;

mod consistency;
mod following;
mod harness_checks;
mod rows;
