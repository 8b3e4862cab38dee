//! Throughline: a Redis-protocol proxy that keeps Redis and Postgres in agreement.
//!
//! The library exists for the binary, its tests and its fuzz targets; it is not a stable API.

mod batch;
pub mod cache;
pub mod cli;
pub mod config;
pub mod follower;
pub mod glob;
pub mod mapping;
pub mod net;
pub mod postgres;
pub mod redis;
pub mod resp;
mod sabotage;
pub mod server;
pub mod telemetry;
