//! What the calls to the ledger's scripts have in common.

use std::sync::Arc;
use std::time::Instant;

use super::history::{Ages, History};
use crate::config::MapConfig;
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::mapping::schema::Route;
use crate::redis::{Call, Script};
use crate::store::MAX_KEYS;
use crate::store::shards::Shard;
use crate::trust::Trust;
use crate::trust::epoch::Epoch;
use crate::trust::links::ShardLinks;
use crate::trust::ownership::Ownership;

/// The ledger as one client's commands find it.
pub struct Ledger {
    pub links: Arc<ShardLinks>,
    epoch: Option<Arc<Epoch>>,
    ages: Ages,
}

impl Ledger {
    pub fn call(&self, shard: &Shard, script: &'static Script) -> Call {
        call(shard, script, self.ages)
    }

    pub fn epoch_id(&self) -> &str {
        self.epoch.as_ref().map_or("", |epoch| &epoch.id)
    }

    pub fn trusts(&self, route: &Route) -> bool {
        self.epoch.as_ref().zip(route.map.as_ref().ok()).is_some_and(|(e, map)| e.trusts(map))
    }

    pub fn is_current(&self) -> bool {
        self.epoch.as_ref().is_some_and(|epoch| !epoch.has_ended())
    }
}

/// Finds the ledger, and whether the copies beside it may be used.
pub struct Ledgers {
    pub trust: Arc<Trust>,
    pub ownership: Arc<Ownership>,
    pub history: Arc<History>,
}

impl Ledgers {
    /// Fails if Redis is out of reach, or if a route's keys may be someone else's.
    pub(super) fn open<'a>(
        &self,
        routes: impl Iterator<Item = &'a Route>,
    ) -> Result<Ledger, Failure> {
        self.history.note_use();
        let epoch = self.trust.epoch(Instant::now());
        let links = epoch.as_ref().map_or_else(|| self.trust.links(), |e| Ok(e.links.clone()))?;
        for route in routes {
            match &route.map {
                Ok(map) => self.trust.require_ownership(map)?,
                Err(_) if self.ownership.has_taken(route) => {}
                Err(fault) => {
                    return Err(Failure::new(format!("this key's map cannot be used: {fault}")));
                }
            }
        }
        Ok(Ledger { links, epoch, ages: self.history.ages() })
    }

    /// The epoch in which all these keys' copies may be used now.
    pub(super) fn epoch_for(&self, keys: &[&Key]) -> Option<Arc<Epoch>> {
        self.history.note_use();
        let epoch = self.trust.epoch(Instant::now());
        epoch.filter(|epoch| keys.iter().all(|key| epoch.trusts(&key.map)))
    }

    /// An epoch is valid only on its own connections: on new ones, Redis may have been restored.
    pub(super) fn links_in(
        &self,
        epoch: Option<&Epoch>,
        keys: &[&Key],
    ) -> Result<Arc<ShardLinks>, Failure> {
        match epoch {
            Some(epoch) => Ok(epoch.links.clone()),
            None => self.trust.links_for(keys.iter().copied()),
        }
    }

    /// The positions of the keys, in groups that one call can take.
    pub(super) fn batches(&self, keys: &[&Key]) -> Vec<Vec<usize>> {
        let by_shard = match self.trust.links() {
            Ok(links) => {
                links.shards.split(keys.iter().map(|key| links.shards.place(&key.name)).enumerate())
            }
            Err(_) => vec![(0..keys.len()).collect()],
        };
        by_shard.iter().flat_map(|places| places.chunks(MAX_KEYS)).map(<[usize]>::to_vec).collect()
    }
}

pub fn call(shard: &Shard, script: &'static Script, ages: Ages) -> Call {
    let mut call = shard.call(script);
    call.key(&shard.names.ledger);
    call.argument("unrecorded_miss_ago", ages.unrecorded_miss);
    call.argument("first_trust_ago", ages.first_trust);
    call
}

pub fn push_map<'a>(call: &'a mut Call, map: &MapConfig) -> &'a mut Call {
    call.argument("pattern", &map.key).argument("fill_timeout", map.fill_timeout)
}

pub fn push_key<'a>(call: &'a mut Call, key: &Key) -> &'a mut Call {
    push_map(call.key(&key.name), &key.map.config)
}
