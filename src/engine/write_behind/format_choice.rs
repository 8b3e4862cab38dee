//! Chooses the format of new entries: 1 while a proxy that knows no other is running.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::ConnectionState;
use super::format::Format;
use crate::redis::RedisError;
use crate::sabotage;
use crate::store::shards::Shard;
use crate::trust::fleet::has_older_proxies;

/// How long after this proxy an older one may take to reconnect, when Redis has dropped both.
const TIME_TO_RECONNECT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct FormatChoice {
    /// When an older proxy was last seen, unless it has gone.
    older_seen: Mutex<Option<Instant>>,
}

impl FormatChoice {
    pub async fn choose(
        &self,
        shard: &Shard,
        connection: &ConnectionState,
    ) -> Result<Format, RedisError> {
        let sees_older = has_older_proxies(shard).await? && sabotage::holds("behind-old-format");
        let mut older_seen = self.older_seen.lock();
        if sees_older {
            if older_seen.replace(Instant::now()).is_none() {
                tracing::warn!(
                    "an older proxy is running, so write-behind uses format 1: until it stops, a \
                     queued increment replaces what SQL does to its column"
                );
            }
            return Ok(Format::One);
        }
        let ConnectionState { first_used, .. } = connection;
        if older_seen.is_some_and(|at| at < *first_used && first_used.elapsed() < TIME_TO_RECONNECT)
        {
            return Ok(Format::One);
        }
        if older_seen.take().is_some() {
            tracing::info!("no older proxy is left, so write-behind uses format 2");
        }
        Ok(Format::Two)
    }
}
