//! This proxy's claims, and what it knows of the other proxies'.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;

use super::existing_keys::{self, complaint};
use super::fields::{
    ANNOUNCE_INTERVAL, ClaimField, claims_channel, former_plain_keys, literals, plain_field,
};
use crate::config::{Config, PlainKeys};
use crate::mapping::claim::{Claim, OtherClaims};
use crate::mapping::map::Map;
use crate::mapping::pattern::Pattern;
use crate::mapping::schema::{Route, Schema};
use crate::redis::{Endpoint, RedisError};
use crate::resp::Frame;
use crate::sabotage;
use crate::store::Names;
use crate::store::scripts::scripts;
use crate::store::shards::{Shard, Shards};
use crate::trust::record::Record;
use crate::trust::state::Trust;

scripts! {
    ANNOUNCE = "announce", " flags=allow-oom";
}

/// How long claims are still heeded once Redis has lost them, as in a flush or a restart.
const TIME_TO_PUT_BACK: Duration = Duration::from_secs(10);

pub struct Ownership {
    pub(super) trust: Arc<Trust>,
    pub(in crate::trust) endpoint: Arc<Endpoint>,
    pub(in crate::trust) names: Arc<Names>,
    state: Mutex<State>,
    /// `None` if this proxy has every map that is claimed, as it usually does.
    others: ArcSwapOption<OtherClaims>,
}

struct State {
    schema: Arc<Schema>,
    plain_keys: PlainKeys,
    /// The maps, by `key`, that `--purge-existing-keys` has yet to be used for.
    may_purge: HashSet<String>,
    /// The sets of keys that were found free of anyone else's keys.
    taken: HashSet<KeySet>,
    /// The ownership record as last read.
    fields: HashSet<String>,
    recorded: Vec<ClaimField>,
    /// Set while `recorded` also has entries that Redis has lost.
    lost_at: Option<Instant>,
    /// What this proxy announces.
    held: Vec<ClaimField>,
    announced: Option<Instant>,
}

pub(super) struct UnheldClaims {
    /// The fields of the claims that this proxy does not announce.
    pub lacked: Vec<String>,
    /// Every claim in the record.
    pub recorded: Vec<ClaimField>,
    pub plain_keys: PlainKeys,
}

/// The keys that a map takes. It stays the same when a key column is widened or renamed, so that
/// DDL needs no new scan for existing keys.
#[derive(PartialEq, Eq, Hash)]
struct KeySet(String, Vec<String>);

impl KeySet {
    fn of(map: &Map) -> Self {
        Self::new(&map.pattern, &map.config.plain_keys)
    }

    fn new(pattern: &Pattern, plain_keys: &PlainKeys) -> Self {
        Self(pattern.description(), plain_keys.globs().to_vec())
    }
}

/// Whether an announcement may bring back a claim that has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Announcement {
    AfterScan,
    Routine,
}

impl Ownership {
    pub fn new(
        trust: &Arc<Trust>,
        endpoint: &Arc<Endpoint>,
        names: &Arc<Names>,
        config: &Config,
        purge_existing_keys: bool,
    ) -> Self {
        let purged = config.maps.iter().filter(|_| purge_existing_keys);
        let state = State {
            schema: Arc::new(Schema::unbound(&config.maps, "")),
            plain_keys: config.plain_keys.clone(),
            may_purge: purged.map(|map| map.key.clone()).collect(),
            taken: HashSet::new(),
            fields: HashSet::new(),
            recorded: Vec::new(),
            lost_at: None,
            held: Vec::new(),
            announced: None,
        };
        Self {
            trust: trust.clone(),
            endpoint: endpoint.clone(),
            names: names.clone(),
            state: Mutex::new(state),
            others: ArcSwapOption::empty(),
        }
    }

    #[inline]
    pub fn others(&self) -> Option<Arc<OtherClaims>> {
        self.others.load_full()
    }

    /// Whether this proxy claimed the route's keys at a time when its map fitted its table.
    pub fn has_taken(&self, route: &Route) -> bool {
        self.state.lock().taken.contains(&KeySet::new(&route.pattern, &route.config.plain_keys))
    }

    /// Whether the record, as last read, holds any claim.
    pub(in crate::trust) fn has_claims(&self) -> bool {
        !self.state.lock().recorded.is_empty()
    }

    /// Claims the maps, which were found free of anyone else's keys.
    pub async fn take(&self, shards: &Shards, maps: &[&Arc<Map>]) -> Result<(), RedisError> {
        let entries: Vec<_> = maps.iter().map(|map| ClaimField::of(Claim::of(map))).collect();
        announce(shards, &self.names, &entries, Announcement::AfterScan).await?;
        let mut state = self.state.lock();
        for map in maps {
            state.may_purge.remove(&map.config.key);
            state.taken.insert(KeySet::of(map));
        }
        self.trust.own(maps.iter().map(|map| map.fingerprint));
        self.update(&mut state);
        Ok(())
    }

    /// Call once all the maps have been found free of those keys. Otherwise their copies would
    /// be taken for plain keys at the next start.
    pub async fn forget_former_plain_keys(
        &self,
        shards: &Shards,
        maps: &[&Arc<Map>],
    ) -> Result<(), RedisError> {
        let Some(current) = maps.first().map(|map| &map.config.plain_keys) else { return Ok(()) };
        let former = former_plain_keys(&self.state.lock().fields, current);
        let Shard { link, names, .. } = shards.home();
        for glob in former.globs() {
            link.call(&["HDEL", &names.owned, &plain_field(glob)]).await?;
        }
        Ok(())
    }

    /// Claims what it can of the schema. Returns a message for each map that matches someone else's
    /// keys.
    pub async fn claim_patterns(
        &self,
        shards: &Shards,
        schema: &Arc<Schema>,
    ) -> Result<Vec<String>, RedisError> {
        let found = self.foreign_keys(shards, schema).await?;
        let is_free = |map: &&Arc<Map>| !found.iter().any(|(_, foreign)| Arc::ptr_eq(foreign, map));
        let free: Vec<_> = schema.maps().filter(is_free).collect();
        self.take(shards, &free).await?;
        if found.is_empty() {
            self.forget_former_plain_keys(shards, &free).await?;
        }
        Ok(found.iter().map(complaint).collect())
    }

    /// One key of someone else's for each map that matches any. Changes nothing in Redis.
    pub async fn foreign_keys(
        &self,
        shards: &Shards,
        schema: &Arc<Schema>,
    ) -> Result<Vec<existing_keys::ExistingKey>, RedisError> {
        let record = Record::read(shards).await?;
        self.observe(&record.owned);
        existing_keys::find(shards, &record, schema, self.unchecked_maps(schema)).await
    }

    /// Leaves out maps whose keys this proxy holds already, or has been told to purge.
    fn unchecked_maps(&self, schema: &Schema) -> Vec<Arc<Map>> {
        let state = self.state.lock();
        let mut held: HashSet<_> = state.schema.maps().map(|map| KeySet::of(map)).collect();
        held.retain(|keys| state.taken.contains(keys));
        let is_unchecked = |map: &&Arc<Map>| {
            !held.contains(&KeySet::of(map)) && !state.may_purge.contains(&map.config.key)
        };
        schema.maps().filter(is_unchecked).cloned().collect()
    }

    /// `None` if this proxy announces every claim in the record.
    pub(super) fn unheld_claims(&self) -> Option<UnheldClaims> {
        let state = self.state.lock();
        let held: HashSet<_> =
            state.held.iter().flat_map(|entry| [&entry.field, &entry.signature]).collect();
        let lacked = state.recorded.iter().filter(|entry| !held.contains(&entry.field));
        let lacked: Vec<_> = lacked.map(|entry| entry.field.clone()).collect();
        (!lacked.is_empty()).then(|| UnheldClaims {
            lacked,
            recorded: state.recorded.clone(),
            plain_keys: state.plain_keys.clone(),
        })
    }

    /// Call before a schema is used. Its maps keep the claims of those that took the same keys.
    pub fn keep_claims(&self, schema: &Arc<Schema>, plain_keys: &PlainKeys) {
        let mut state = self.state.lock();
        state.schema = schema.clone();
        state.plain_keys = plain_keys.clone();
        let taken = schema.maps().filter(|map| state.taken.contains(&KeySet::of(map)));
        self.trust.own(taken.map(|map| map.fingerprint));
        self.update(&mut state);
    }

    /// Keeps this proxy's claims in the record, and learns of the others'.
    pub(in crate::trust) async fn keep_claims_announced(
        &self,
        shards: &Shards,
        record: &Record,
    ) -> Result<(), RedisError> {
        self.observe(&record.owned);
        let plain_keys = self.state.lock().plain_keys.clone();
        for field in plain_keys.globs().iter().map(|glob| plain_field(glob)) {
            if !record.owned.contains(&field) {
                let Shard { link, names, .. } = shards.home();
                // Redis refuses this while it is out of memory, and then stores no plain key either.
                let _ = link.call(&["HSET", &names.owned, &field, ""]).await;
            }
        }
        let is_due = {
            let state = self.state.lock();
            let lacks = |field: &String| {
                !record.owned.contains(field) || record.partly_owned.contains(field)
            };
            state.announced.is_none_or(|at| at.elapsed() >= ANNOUNCE_INTERVAL)
                || state.held.iter().any(|entry| lacks(&entry.field) || lacks(&entry.signature))
        };
        if is_due { self.announce_held(shards).await } else { Ok(()) }
    }

    /// Also puts the claims back after a flush.
    pub async fn announce_held(&self, shards: &Shards) -> Result<(), RedisError> {
        let held = self.state.lock().held.clone();
        let ended = announce(shards, &self.names, &held, Announcement::Routine).await?;
        self.state.lock().announced = Some(Instant::now());
        if self.give_up(&ended) {
            // The trust record may still list those maps. This makes the follower start anew.
            for Shard { link, names, .. } in &shards.all {
                link.call(&["HDEL", &names.trust, "epoch", "step"]).await?;
            }
            shards.announce_new_epoch().await?;
        }
        Ok(())
    }

    /// These claims ended while this proxy was cut off, so their keys may be plain ones by now and
    /// must be scanned again. Returns whether any map is affected.
    fn give_up(&self, ended: &HashSet<String>) -> bool {
        if ended.is_empty() {
            return false;
        }
        let mut state = self.state.lock();
        let schema = state.schema.clone();
        let has_ended = |map: &&Arc<Map>| ended.contains(&ClaimField::of(Claim::of(map)).field);
        let lost: Vec<_> = schema.maps().filter(has_ended).collect();
        for map in &lost {
            tracing::warn!("the claim on '{}' ended while this proxy was away", map.config.key);
            state.taken.remove(&KeySet::of(map));
            self.trust.disown(map);
        }
        self.update(&mut state);
        !lost.is_empty()
    }

    /// Takes in the fields of the ownership record, as they have just been read.
    pub(super) fn observe(&self, fields: &HashSet<String>) {
        let mut state = self.state.lock();
        if state.fields == *fields && state.lost_at.is_none() {
            return;
        }
        let mut lost = std::mem::replace(&mut state.recorded, ClaimField::read_all(fields));
        lost.retain(|entry| entry.is_lost_from(fields) && sabotage::holds("claim-outlasts-flush"));
        let lost_at = state.lost_at.take().unwrap_or_else(Instant::now);
        if !lost.is_empty() && lost_at.elapsed() < TIME_TO_PUT_BACK {
            state.recorded.extend(lost);
            state.lost_at = Some(lost_at);
        }
        state.fields = fields.clone();
        self.update(&mut state);
    }

    /// Works out what follows from the schema and the record.
    fn update(&self, state: &mut State) {
        let schema = state.schema.clone();
        let taken = schema.maps().filter(|map| state.taken.contains(&KeySet::of(map)));
        state.held = taken.map(|map| ClaimField::of(Claim::of(map))).collect();
        // A map that cannot be bound for now is still this proxy's.
        for route in schema.routes.iter().filter(|route| route.map.is_err()) {
            let signature = route.pattern.signature();
            let alike = |entry: &&ClaimField| literals(&entry.signature) == literals(&signature);
            state.held.extend(state.recorded.iter().filter(alike).cloned());
        }

        let own: HashSet<_> =
            schema.maps().map(|map| ClaimField::of(Claim::of(map)).field).collect();
        let lacked = state.recorded.iter().filter(|entry| !own.contains(&entry.field));
        let lacked: Vec<_> = lacked.filter_map(|entry| entry.claim.clone()).collect();
        let known = self.others();
        let is_news = |claim: &&Claim| {
            !known.iter().flat_map(|known| known.iter()).any(|known| known == *claim)
                && !schema.routes.iter().any(|route| route.config.key == claim.key)
        };
        let news: Vec<_> = lacked.iter().filter(is_news).map(|claim| claim.key.clone()).collect();
        let others =
            (!lacked.is_empty()).then(|| OtherClaims::new(lacked, state.plain_keys.clone()));
        self.others.store(others.map(Arc::new));
        for key in news {
            tracing::info!(
                "'{key}' is claimed for a map that this proxy lacks, so its keys are not plain \
                 Redis here until no proxy has had that map for 30 s"
            );
        }
    }
}

/// Returns the fields that were left out because their claims have ended.
async fn announce(
    shards: &Shards,
    names: &Names,
    entries: &[ClaimField],
    kind: Announcement,
) -> Result<HashSet<String>, RedisError> {
    if entries.is_empty() {
        return Ok(HashSet::new());
    }
    let replies = shards.run_on_all(|shard| {
        let mut call = shard.call(&ANNOUNCE);
        call.key(&shard.names.owned).argument("claims_channel", claims_channel(names));
        call.argument("after_scan", kind == Announcement::AfterScan);
        for entry in entries {
            call.argument("field", &entry.field).argument("signature", &entry.signature);
        }
        call
    });
    let replies = replies.await?;
    Ok(replies.iter().flat_map(Frame::items).filter_map(Frame::text).map(str::to_owned).collect())
}
