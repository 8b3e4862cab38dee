//! Before a map is claimed, this scans Redis for keys that match it and that the application stored
//! itself. The proxy must not take those for copies, or purge them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use super::fields::{ABANDONED_AFTER, ClaimField, former_plain_keys};
use crate::mapping::claim::Claim;
use crate::mapping::map::Map;
use crate::mapping::schema::Schema;
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::store::key_scan::KeyScan;
use crate::store::shards::{Shard, Shards};
use crate::trust::record::Record;
use crate::{resp, sabotage};

const RECLAIM_PATIENCE: Duration = Duration::from_secs(2);

/// Someone else's key, and the map that would take it.
pub type ExistingKey = (Bytes, Arc<Map>);

pub fn complaint((name, map): &ExistingKey) -> String {
    format!(
        "{}: map '{}' matches keys that were in Redis first, such as '{}'. Change the pattern, \
         list them in plain_keys, or start once with --purge-existing-keys to delete them",
        map.config.origin,
        map.config.key,
        name.escape_ascii()
    )
}

/// Returns one such key for each of `maps` that matches any.
pub async fn find(
    shards: &Shards,
    record: &Record,
    schema: &Arc<Schema>,
    mut maps: Vec<Arc<Map>>,
) -> Result<Vec<ExistingKey>, RedisError> {
    let mut recorded = RecordedClaims(ClaimField::read_all(&record.owned));
    maps.iter().for_each(|map| recorded.warn_if_matching_has_changed(map));
    let unattended = !maps.is_empty() && is_unattended(shards, record, &recorded).await?;
    // A claim stands for a while after its keys have been listed as plain, and says nothing of those.
    let plain_keys = maps.first().map(|map| map.config.plain_keys.clone()).unwrap_or_default();
    let once_plain = former_plain_keys(&record.owned, &plain_keys);
    maps.retain(|map| unattended || !once_plain.globs().is_empty() || !recorded.includes(map));
    let is_claimed = |recorded: &RecordedClaims, (name, map): &ExistingKey| {
        recorded.takes(name, map) && !once_plain.contains(name)
    };

    let mut scan = KeyScan::new(schema.clone(), maps);
    let (mut unclaimed, mut lasting) = (Vec::<ExistingKey>::new(), Vec::<ExistingKey>::new());
    while !scan.is_done() && !scan.maps.is_empty() {
        let page = scan.page(shards).await?.into_iter();
        let (claimed, others): (Vec<_>, _) = page.partition(|key| is_claimed(&recorded, key));
        keep_one_for_each_map(others, &mut scan, &mut unclaimed);
        if unattended {
            keep_one_for_each_map(without_expiry(shards, claimed).await?, &mut scan, &mut lasting);
        }
    }
    // A proxy that started beside this one may have claimed the pattern and stored since.
    // And if Redis has evicted the whole record, the proxies that are running soon put it back.
    let deadline = Instant::now() + RECLAIM_PATIENCE;
    while !unclaimed.is_empty() {
        let fields = Record::read(shards).await?.owned;
        recorded = RecordedClaims(ClaimField::read_all(&fields));
        unclaimed.retain(|key| !is_claimed(&recorded, key));
        if !fields.is_empty() || Instant::now() > deadline {
            break;
        }
        tokio::time::sleep(RECLAIM_PATIENCE / 200).await;
    }
    Ok([unclaimed, lasting].concat())
}

fn keep_one_for_each_map(keys: Vec<ExistingKey>, scan: &mut KeyScan, found: &mut Vec<ExistingKey>) {
    for (name, map) in keys {
        if scan.maps.extract_if(.., |other| Arc::ptr_eq(other, &map)).count() > 0 {
            found.push((name, map));
        }
    }
}

/// Whether claims stand only because no proxy has been running to end them. The application may
/// have gone back to using Redis directly meanwhile.
async fn is_unattended(
    shards: &Shards,
    record: &Record,
    recorded: &RecordedClaims,
) -> Result<bool, RedisError> {
    if recorded.0.is_empty() || record.has_leader() || !sabotage::holds("unattended-claim") {
        return Ok(false);
    }
    let Shard { link, names, .. } = shards.home();
    let values = link.call(&["HVALS", &names.owned]).await?;
    let times = values.items().iter().filter_map(|value| value.text()?.parse::<i64>().ok());
    let last_seen = times.max().unwrap_or(0).max(record.lease_until_ms);
    Ok(record.now_us / 1000 - last_seen > ABANDONED_AFTER.as_millis() as i64)
}

/// The keys that have no TTL. Every copy has one, so the application must have stored these.
async fn without_expiry(
    shards: &Shards,
    keys: Vec<ExistingKey>,
) -> Result<Vec<ExistingKey>, RedisError> {
    let commands: Vec<_> =
        keys.iter().map(|(name, _)| resp::command(&[b"PTTL", &name[..]])).collect();
    let asking =
        keys.iter().zip(&commands).map(|((name, _), ask)| shards.of(name).link.exchange(ask));
    let lives = join_all(asking.collect::<Vec<_>>()).await;
    let mut lasting = Vec::new();
    for (key, life) in keys.into_iter().zip(lives) {
        if life? == Frame::Integer(-1) {
            lasting.push(key);
        }
    }
    Ok(lasting)
}

/// What the ownership record holds.
struct RecordedClaims(Vec<ClaimField>);

impl RecordedClaims {
    fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.0.iter().filter_map(|entry| entry.claim.as_ref())
    }

    /// Whether only proxies of the first release have claimed the map's pattern.
    fn is_from_first_release(&self, map: &Map) -> bool {
        let signature = map.pattern.signature();
        let mut alike = self.0.iter().filter(|entry| entry.signature == signature).peekable();
        alike.peek().is_some() && alike.all(|entry| entry.claim.is_none())
    }

    /// Whether every key of the map is the proxies' already.
    fn includes(&self, map: &Map) -> bool {
        let wanted = Claim::of(map);
        self.claims().any(|claim| claim.includes(&wanted))
            || self.is_from_first_release(map) && !map.pattern.matches_more_than_first_release()
    }

    fn takes(&self, key: &[u8], map: &Map) -> bool {
        self.claims().any(|claim| claim.takes(key))
            || self.is_from_first_release(map) && map.pattern.matched_in_first_release(key)
    }

    fn warn_if_matching_has_changed(&self, map: &Map) {
        if map.pattern.stops_at_colons() && self.is_from_first_release(map) {
            tracing::warn!(
                "map '{}' last ran under a release in which its text could hold ':'. Text now \
                 stops there; write <name...> for a column whose values hold one",
                map.config.key
            );
        }
    }
}
