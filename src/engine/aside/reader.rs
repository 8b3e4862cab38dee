//! Reads that the local cache could not answer. A miss is nil, and is recorded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use indexmap::IndexMap;

use super::ledger::{Ledgers, call, push_key};
use super::open_misses::{OpenMisses, Waiting};
use super::scripts::ASIDE_GET;
use crate::copies::local_reads::{Fetch, KeyRef, Read};
use crate::mapping::map::Key;
use crate::mapping::ops::{Op, Value};
use crate::resp::Frame;
use crate::trust::Entry;
use crate::trust::epoch::Epoch;

/// Whether the proxy can answer this command on an `aside` key, from memory if it has the value.
pub fn can_answer(op: &Op) -> bool {
    op.is_string_read
}

/// A key, and how many reads want it. On a multiplexed connection, each may be a filler.
type CountedKey = (Key, usize);

/// The reply of lua/aside_get.lua.
enum GetReply {
    /// Another client is about to store one of the keys.
    Wait,
    Entries(Vec<Entry>),
}

pub struct Reader<'a> {
    pub(super) ledgers: &'a Ledgers,
    pub(super) misses: &'a OpenMisses,
}

impl Fetch for Reader<'_> {
    async fn fetch_missed(&self, wanted: Vec<&KeyRef<'_>>, _atomic: bool) -> Vec<Read> {
        let mut asked = IndexMap::new();
        for &key in &wanted {
            asked.entry(&key.name).or_insert_with(|| (key.to_key(), 0)).1 += 1;
        }
        let keys: Vec<_> = asked.values().map(|(key, _)| key).collect();
        let mut entries = vec![None; keys.len()];
        for batch in self.ledgers.batches(&keys) {
            let keys: Vec<_> = batch.iter().map(|&place| &asked[place]).collect();
            let found = Box::pin(self.read_aside(&keys, Duration::ZERO)).await;
            for (place, entry) in batch.into_iter().zip(found) {
                entries[place] = Some(entry);
            }
        }
        let answer = |key: &&KeyRef| entries[asked.get_index_of(&key.name)?].clone().map(Ok);
        wanted.iter().filter_map(answer).collect()
    }
}

impl Reader<'_> {
    /// Copies with less than `life` left are given that much, as far as the ledger allows.
    pub(super) async fn read_aside(&self, keys: &[&CountedKey], life: Duration) -> Vec<Arc<Entry>> {
        let mut waiting = Waiting::start();
        loop {
            if let Some(entries) =
                self.try_read_aside(keys, life, waiting.so_far(self.misses)).await
            {
                return entries;
            }
            waiting.pause().await;
        }
    }

    /// `None` if the client should wait.
    async fn try_read_aside(
        &self,
        keys: &[&CountedKey],
        life: Duration,
        waited: Duration,
    ) -> Option<Vec<Arc<Entry>>> {
        let epoch = self.ledgers.epoch_for(&only_keys(keys));
        let local = epoch.as_ref().and_then(|epoch| epoch.local.as_ref());
        let local = local.map(|local| (local, local.stamp()));
        let found = match self.send_get(keys, epoch.as_deref(), life, waited).await {
            Some(GetReply::Wait) => return None,
            Some(GetReply::Entries(entries)) => entries,
            None => {
                self.ledgers.history.note_unrecorded_miss();
                Vec::new()
            }
        };
        let mut found = found.into_iter().map(Arc::new);
        let finish = |(key, reads): &CountedKey| {
            let (entry, stats) = (found.next().unwrap_or_else(|| absent().into()), &key.map.stats);
            match (&entry.value, &epoch) {
                (Some(_), _) => &stats.redis_hits,
                (None, Some(_)) => &stats.loads,
                (None, None) => &stats.bypasses,
            }
            .add(1);
            if entry.value.is_none() {
                self.misses.add(*reads);
            }
            // An absence is not kept in memory, since each miss must reach the ledger.
            let is_string = matches!(entry.value, Some(Value::String(_)));
            if let Some((local, stamp)) = local.filter(|_| is_string) {
                local.store(&key.name, entry.clone(), stamp);
            }
            entry
        };
        Some(keys.iter().copied().map(finish).collect())
    }

    /// With no epoch, every key is a miss. `None` if Redis is out of reach.
    async fn send_get(
        &self,
        keys: &[&CountedKey],
        epoch: Option<&Epoch>,
        life: Duration,
        waited: Duration,
    ) -> Option<GetReply> {
        let links = self.ledgers.links_in(epoch, &only_keys(keys)).ok()?;
        let shard = links.shards.of(&keys[0].0.name);
        let mut call = call(shard, &ASIDE_GET, self.ledgers.history.ages());
        call.argument("epoch", epoch.map(|epoch| &epoch.id));
        call.argument("waited_ms", waited).argument("life_ms", life);
        for (key, reads) in keys {
            push_key(&mut call, key).argument("reads", reads);
        }
        let asked = Instant::now();
        Some(match shard.run(&call).await.ok()? {
            Frame::Nil => GetReply::Wait,
            reply => GetReply::Entries(copies(&reply, asked).collect()),
        })
    }
}

fn only_keys<'a>(asked: &[&'a CountedKey]) -> Vec<&'a Key> {
    asked.iter().map(|(key, _)| key).collect()
}

fn absent() -> Entry {
    Entry { value: None, deadline: Instant::now() }
}

/// The copies in the script's reply. Their bytes are copied, so that none keeps the reply alive.
fn copies(reply: &Frame, asked: Instant) -> impl Iterator<Item = Entry> {
    reply.items().chunks_exact(2).map(move |pair| Entry {
        value: match &pair[0] {
            Frame::String(value) => Some(Value::String(Bytes::copy_from_slice(value))),
            Frame::Nil => None,
            // To these reads, every other type is alike.
            _ => Some(Value::Hash(Vec::new())),
        },
        deadline: asked + Duration::from_millis(pair[1].integer().unwrap_or(0).max(0) as u64),
    })
}
