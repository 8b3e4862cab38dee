//! What follows a client's FLUSHALL, FLUSHDB or SWAPDB.

use crate::backends::Backends;
use crate::store::shards::Shard;

/// A database that is swapped back in brings a record that is no longer true.
pub async fn database_swapped(backends: &Backends) {
    if let Ok(links) = backends.trust.links() {
        let Shard { link, names, .. } = links.home();
        let _ = link.call(&["HDEL", &names.trust, "epoch", "step", "holders"]).await;
    }
    database_replaced(backends).await;
}

/// Call when a client has emptied or swapped the mapped database, which Redis does not announce.
pub async fn database_replaced(backends: &Backends) {
    if let Ok(links) = backends.trust.links() {
        let flushed = backends.trust.epoch_id();
        let _ = links.shards.announce_new_epoch().await;
        let _ = backends.ownership.announce_held(&links.shards).await;
        links.all_shards().wait_for_readers().await;
        if let Some(flushed) = flushed {
            let patience = backends.config.get().changes.max_staleness;
            let _ = tokio::time::timeout(patience, aside_maps_trusted(backends, &flushed)).await;
        }
    }
}

/// Until then the client would find its `aside` keys answering as if they were evicted at once.
async fn aside_maps_trusted(backends: &Backends, flushed_epoch: &str) {
    let schema = backends.schema.current();
    let is_trusted = |map| {
        let is_new = backends.trust.epoch_id().is_some_and(|epoch| epoch != flushed_epoch);
        is_new && backends.trust.distrust(map).is_none()
    };
    let mut records = backends.trust.record_updates();
    while !schema.maps().filter(|map| !map.loads_rows()).all(|map| is_trusted(map)) {
        let _ = records.changed().await;
    }
}
