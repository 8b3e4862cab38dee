//! Keys that were there first are not ours. A pattern is the proxy's once it is in the ownership
//! record, and gets there only if it matches no key or the operator says so.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Cache;
use super::key_scan::KeyScan;
use super::record::Record;
use super::scripts::CLAIM;
use super::shards::{Shard, Shards};
use crate::mapping::map::Map;
use crate::mapping::schema::Schema;
use crate::redis::RedisError;

const RECLAIM_PATIENCE: Duration = Duration::from_secs(2);

pub fn complaint((name, map): &(Bytes, Arc<Map>)) -> String {
    format!(
        "{}: map '{}' matches keys that were in Redis first, such as '{}'. Change the pattern, \
         or start once with --purge-existing-keys to delete them",
        map.config.origin,
        map.config.key,
        name.escape_ascii()
    )
}

impl Cache {
    /// Claims the schema's patterns. Returns a message for each that has someone else's keys.
    pub async fn claim_patterns(
        &self,
        shards: &Shards,
        schema: &Arc<Schema>,
    ) -> Result<Vec<String>, RedisError> {
        let found = self.foreign_keys(shards, schema).await?;
        let is_ours = |map: &&Arc<Map>| !found.iter().any(|(_, foreign)| Arc::ptr_eq(foreign, map));
        schema
            .maps()
            .filter(is_ours)
            .for_each(|map| _ = self.claimed.insert(map.pattern.signature()));
        self.record_claims(shards).await?;
        self.keep_claims(schema);
        Ok(found.iter().map(complaint).collect())
    }

    /// One key of someone else's for each pattern that matches any. Changes nothing.
    pub async fn foreign_keys(
        &self,
        shards: &Shards,
        schema: &Arc<Schema>,
    ) -> Result<Vec<(Bytes, Arc<Map>)>, RedisError> {
        let mut recorded = Record::read(shards).await?.owned;
        let is_new = |map: &&Arc<Map>| {
            let signature = map.pattern.signature();
            !recorded.contains(&signature) && !self.claimed.contains(&signature)
        };
        let new = schema.maps().filter(is_new).filter(|_| !self.purge_existing_keys);
        let mut scan = KeyScan::new(schema.clone(), new.cloned().collect());
        let mut found: Vec<(Bytes, Arc<Map>)> = Vec::new();
        while !scan.is_done() && !scan.maps.is_empty() {
            for (name, map) in scan.page(shards).await? {
                if scan.maps.extract_if(.., |other| Arc::ptr_eq(other, &map)).count() > 0 {
                    found.push((name, map));
                }
            }
        }
        // A proxy that started beside this one may have claimed the pattern and stored since.
        // And if Redis has evicted the whole record, the proxies that are running soon put it back.
        let deadline = Instant::now() + RECLAIM_PATIENCE;
        while !found.is_empty() {
            recorded = Record::read(shards).await?.owned;
            found.retain(|(_, map)| !recorded.contains(&map.pattern.signature()));
            if !recorded.is_empty() || Instant::now() > deadline {
                break;
            }
            tokio::time::sleep(RECLAIM_PATIENCE / 200).await;
        }
        Ok(found)
    }

    /// Marks the maps whose patterns this proxy has claimed, whatever else about them is new.
    pub(super) fn keep_claims(&self, schema: &Schema) {
        let ours = schema.maps().filter(|map| self.claimed.contains(&map.pattern.signature()));
        let ours: Vec<_> = ours.map(|map| map.fingerprint).collect();
        self.trust.owned.rcu(|owned| owned.iter().chain(&ours).copied().collect::<HashSet<_>>());
    }

    /// Also puts the claims back after a flush.
    pub(super) async fn record_claims(&self, shards: &Shards) -> Result<(), RedisError> {
        let claim = |shard: &Shard| {
            let mut call = shard.call(&CLAIM);
            call.key(&shard.names.owned);
            self.claimed.iter().for_each(|signature| _ = call.arg(&*signature));
            call
        };
        shards.run_on_all(claim).await.map(drop)
    }
}
