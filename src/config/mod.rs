//! The configuration file and its environment overrides, checked as far as needs no server.

mod address;
mod error;
mod keys;
mod live;
mod map;
mod postgres_url;
mod reader;
mod redis_url;
mod sections;
mod settings;
#[cfg(test)]
mod tests;
mod url;
mod values;

pub use address::Address;
pub use error::ConfigError;
pub use keys::{PlainKeys, Segment, parse_pattern};
pub use live::LiveConfig;
pub use map::{AlsoEvictOn, MapConfig, Member, Mode, OnDel, Shape, TableName};
pub use postgres_url::{PostgresUrl, SslMode};
pub use redis_url::{RedisUrl, Topology};
pub use sections::{
    Changes, Limits, ListenerTls, LocalCacheConfig, LogConfig, LogFormat, PostgresConfig,
    RedisConfig, Source,
};
pub use settings::Config;
