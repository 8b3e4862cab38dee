//! What follows a client's FLUSHALL, FLUSHDB or SWAPDB.

use std::time::Instant;

use super::Cache;
use super::shards::Shard;

impl Cache {
    /// A database that is swapped back in brings a record that is no longer true.
    pub async fn database_swapped(&self) {
        if let Ok(links) = self.trust.links() {
            let Shard { link, names, .. } = links.home();
            let _ = link.call(&["HDEL", &names.trust, "epoch", "step"]).await;
        }
        self.database_replaced().await;
    }

    /// Call when a client has emptied or swapped the mapped database, which Redis does not announce.
    pub async fn database_replaced(&self) {
        if let Ok(links) = self.trust.links() {
            let flushed = self.trust.epoch_id();
            let _ = links.shards.announce_new_epoch().await;
            let _ = self.record_claims(&links.shards).await;
            self.outlast_read_leases(Instant::now()).await;
            if let Some(flushed) = flushed {
                let patience = self.config().changes.max_staleness;
                let _ = tokio::time::timeout(patience, self.aside_maps_trusted(&flushed)).await;
            }
        }
    }

    /// Until then the client would find its `aside` keys answering as if they were evicted at once.
    async fn aside_maps_trusted(&self, flushed_epoch: &str) {
        let schema = self.schema();
        let is_trusted = |map| {
            let is_new = self.trust.epoch_id().is_some_and(|epoch| epoch != flushed_epoch);
            is_new && self.trust.distrust(map).is_none()
        };
        let mut readings = self.trust.readings();
        while !schema.maps().filter(|map| !map.loads_rows()).all(|map| is_trusted(map)) {
            let _ = readings.changed().await;
        }
    }
}
