//! Keys that were there first are not ours. A pattern is the proxy's once it is in the ownership
//! record, and gets there only if it matches no key or the operator says so.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use super::Cache;
use super::record::Record;
use super::scripts::CLAIM;
use super::shards::{Shard, Shards};
use crate::glob;
use crate::mapping::map::Map;
use crate::mapping::schema::Schema;
use crate::redis::RedisError;
use crate::resp::{self, Frame};

const START: Bytes = Bytes::from_static(b"0");

const RECLAIM_PATIENCE: Duration = Duration::from_secs(2);

/// Walks the keys of some maps, a page at a time, so that Redis serves others in between.
pub struct KeyScan {
    schema: Arc<Schema>,
    pub maps: Vec<Arc<Map>>,
    glob: String,
    /// The shard that is being walked, and the cursor there.
    cursor: Option<(usize, Bytes)>,
}

impl KeyScan {
    pub fn new(schema: Arc<Schema>, maps: Vec<Arc<Map>>) -> Self {
        let glob = match &maps[..] {
            [only] => only.pattern.glob(),
            _ => glob::escape(&common_prefix(&maps)) + "*",
        };
        let cursor = (!maps.is_empty()).then_some((0, START));
        Self { schema, maps, glob, cursor }
    }

    pub fn is_done(&self) -> bool {
        self.cursor.is_none()
    }

    /// The next keys that belong to the maps, each with its map.
    pub async fn page(&mut self, shards: &Shards) -> Result<Vec<(Bytes, Arc<Map>)>, RedisError> {
        let Some((place, cursor)) = &self.cursor else { return Ok(Vec::new()) };
        let Shard { link, names: own, .. } = &shards.all[*place];
        let scan: [&[u8]; 6] = [b"SCAN", cursor, b"MATCH", self.glob.as_bytes(), b"COUNT", b"1000"];
        let reply = link.call(&scan).await?;
        let [Frame::String(next), Frame::Array(names)] = reply.items() else {
            return Err(RedisError::unavailable("an odd reply to SCAN"));
        };
        self.cursor = match *next == START {
            true => (place + 1 < shards.all.len()).then_some((place + 1, START)),
            false => Some((*place, next.clone())),
        };
        let with_map = |name: &Bytes| {
            let map = self.schema.route(name)?.0.map.as_ref().ok()?;
            self.maps
                .iter()
                .any(|wanted| Arc::ptr_eq(wanted, map))
                .then(|| (name.clone(), map.clone()))
        };
        let names = names.iter().filter_map(Frame::bytes);
        Ok(names
            .filter(|name| !name.starts_with(own.prefix.as_bytes()))
            .filter_map(with_map)
            .collect())
    }

    /// Deletes the next page of keys, and returns how many there were.
    pub async fn delete_page(&mut self, shards: &Shards) -> Result<usize, RedisError> {
        let shard = &shards.all[self.cursor.as_ref().map_or(0, |(place, _)| *place)];
        let names: Vec<_> = self.page(shards).await?.into_iter().map(|(name, _)| name).collect();
        // A Cluster takes one slot's keys at a time, and refuses those that it does not serve.
        let most = if shard.node.is_some() { 1 } else { usize::MAX };
        let unlink = |names: &[Bytes]| resp::command(&[&["UNLINK".into()], names].concat());
        let commands: Vec<_> = names.chunks(most).map(unlink).collect();
        for result in
            join_all(commands.iter().map(|c| shard.link.exchange(c)).collect::<Vec<_>>()).await
        {
            result.or_else(|e| if e.has_code(&["MOVED"]) { Ok(Frame::Nil) } else { Err(e) })?;
        }
        Ok(names.len())
    }
}

fn common_prefix(maps: &[Arc<Map>]) -> String {
    let first = maps.first().map_or("", |map| map.pattern.prefix());
    let mut ends = (0..=first.len()).rev().filter_map(|end| first.get(..end));
    let common =
        ends.find(|prefix| maps.iter().all(|map| map.pattern.prefix().starts_with(prefix)));
    common.unwrap_or_default().to_owned()
}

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
