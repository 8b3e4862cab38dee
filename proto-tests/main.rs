//! Black-box tests: the real binary against private Postgres and Redis servers.

mod harness;
mod pair;

mod aside;
mod cluster;
mod consistency;
mod drop_in;
mod following;
mod harness_checks;
mod manual;
mod operations;
mod patterns;
mod rows;
mod write_behind;
