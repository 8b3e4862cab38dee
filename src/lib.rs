//! Throughline: a Redis-protocol proxy that keeps Redis and Postgres in agreement.
//!
//! The library exists for the binary, its tests and its fuzz targets; it is not a stable API.

pub mod backends;
mod batch;
pub mod cli;
pub mod config;
pub mod copies;
pub mod engine;
pub mod failure;
pub mod follower;
pub mod glob;
pub mod mapping;
pub mod net;
pub mod postgres;
pub mod redis;
pub mod resp;
pub mod rows;
mod sabotage;
pub mod server;
pub mod store;
pub mod telemetry;
pub mod trust;
