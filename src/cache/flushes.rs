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
            let _ = links.shards.announce_new_epoch().await;
            let _ = self.record_claims(&links.shards).await;
            self.outlast_read_leases(Instant::now()).await;
        }
    }
}
