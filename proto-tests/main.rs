//! Black-box tests: the real binary against private Postgres and Redis servers.

mod harness;

mod harness_checks;
