//! The trust record: what the follower says about which maps are cached, and how far it has
//! followed.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::scripts::STATUS;
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::store::shards::{Shard, Shards};

const MAP_FIELD: &str = "map:";

/// Times are by Redis's clock, so no two machines' clocks are ever compared.
#[derive(Clone, Debug)]
pub struct Record {
    /// The local time just before it was asked for.
    pub asked: Instant,
    pub now_us: i64,
    /// Names this run of this Redis.
    pub identity: String,
    /// `None` if there is no record, or if it was written on another run of Redis.
    pub epoch: Option<String>,
    pub leader: Option<String>,
    pub lease_until_ms: i64,
    pub slot: Option<String>,
    pub handing_over: bool,
    /// Every transaction committed before this has been applied.
    pub as_of_us: i64,
    /// The follower's setting. No proxy trusts an older heartbeat, whatever its own setting is.
    pub max_staleness: Duration,
    pub fingerprints: HashSet<u64>,
    /// The fields of the ownership record.
    pub owned: HashSet<String>,
    /// The patterns that some shard's ownership record lacks.
    pub partly_owned: HashSet<String>,
    /// Whether a Cluster's slots are moving, or are no longer where the reader believes.
    pub is_moving: bool,
}

impl Record {
    /// What holds on every shard.
    pub async fn read(shards: &Shards) -> Result<Self, RedisError> {
        let asked = Instant::now();
        let replies = shards.run_on_all(|shard| {
            let mut call = shard.call(&STATUS);
            call.key(&shard.names.owned);
            call
        });
        let replies = replies.await?;
        let mut record = Self::parse(shards.home(), &replies[0], asked)?;
        for (shard, reply) in shards.all.iter().zip(&replies).skip(1) {
            record.merge_shard(Self::parse(shard, reply, asked)?);
        }
        record.is_moving |= shards.layout.as_ref().is_some_and(|layout| !layout.is_at_rest);
        Ok(record)
    }

    fn merge_shard(&mut self, other: Self) {
        let both = format!("{} {}", self.identity, other.identity);
        self.identity = sha1_smol::Sha1::from(both).digest().to_string();
        self.epoch = self.epoch.take().filter(|epoch| other.epoch.as_ref() == Some(epoch));
        self.as_of_us = self.as_of_us.min(other.as_of_us);
        self.fingerprints.retain(|fingerprint| other.fingerprints.contains(fingerprint));
        self.partly_owned.extend(self.owned.symmetric_difference(&other.owned).cloned());
        self.owned.extend(other.owned);
        self.is_moving |= other.is_moving;
    }

    fn parse(shard: &Shard, reply: &Frame, asked: Instant) -> Result<Self, RedisError> {
        let [now, identity, fields, owned] = reply.items() else {
            return Err(RedisError::unavailable("an odd reply to the status script"));
        };
        let identity = identity.text().unwrap_or_default();
        let claim = identity.split_once('/').map(|(_, claim)| claim);
        let current = fields.field("redis").and_then(Frame::text) == Some(identity);
        let text = |name| fields.field(name)?.text().filter(|_| current).map(str::to_owned);
        let number = |name| -> i64 { text(name).and_then(|text| text.parse().ok()).unwrap_or(0) };
        Ok(Self {
            asked,
            now_us: now.integer().unwrap_or(0),
            identity: identity.to_owned(),
            epoch: text("epoch"),
            leader: text("leader"),
            lease_until_ms: number("lease_until"),
            slot: fields.field("slot").and_then(Frame::text).map(str::to_owned),
            handing_over: text("handover").is_some(),
            as_of_us: number("as_of"),
            max_staleness: Duration::from_micros(number("max_staleness").unsigned_abs()),
            fingerprints: if current { fingerprints(fields) } else { HashSet::new() },
            owned: owned.items().iter().filter_map(Frame::text).map(str::to_owned).collect(),
            partly_owned: HashSet::new(),
            is_moving: claim != shard.node.as_ref().map(|node| node.report.claim.as_str()),
        })
    }

    pub fn has_leader(&self) -> bool {
        self.leader.is_some() && self.lease_until_ms > self.now_us / 1000
    }

    /// How far behind the follower may be. A heartbeat from the future means that Redis's clock was
    /// set back, and proves nothing.
    pub fn lag(&self) -> Duration {
        u64::try_from(self.now_us - self.as_of_us).map_or(Duration::MAX, Duration::from_micros)
    }
}

pub fn map_field(fingerprint: u64) -> String {
    format!("{MAP_FIELD}{fingerprint:016x}")
}

/// The maps that a record lists as trusted.
pub fn fingerprints(fields: &Frame) -> HashSet<u64> {
    let names = fields.items().iter().step_by(2).filter_map(Frame::text);
    names.filter_map(|name| u64::from_str_radix(name.strip_prefix(MAP_FIELD)?, 16).ok()).collect()
}
