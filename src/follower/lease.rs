//! The follower's hold on the trust record. Every call renews it, and fails once it is deposed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use bytes::Bytes;

use crate::cache::Cache;
use crate::cache::record::fingerprints;
use crate::cache::scripts::{INVALIDATE, MAX_KEYS, Names, RECORD, SUCCEED, new_token};
use crate::redis::{Call, Link, Script};
use crate::resp::Frame;

/// A call in doubt costs a purge, so the follower waits for Redis far longer than a client would.
const REDIS_PATIENCE: Duration = Duration::from_secs(10);
const SHORTEST_LEASE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("another proxy is the follower")]
pub struct Deposed;

pub struct Lease {
    pub link: Link,
    pub names: Arc<Names>,
    name: String,
    length: Duration,
    step: String,
    /// Redis's time at the last call.
    pub now_us: i64,
    pub renewed: Instant,
    /// Set when Redis has lost the record, and it was started afresh.
    pub reset: bool,
}

/// What the proxies are told of an edit.
#[derive(Clone, Copy)]
pub enum Announce {
    Nothing,
    NewEpoch,
    Heartbeat,
    Election,
}

impl Lease {
    pub async fn connect(cache: &Cache, name: &str) -> anyhow::Result<Self> {
        let length = SHORTEST_LEASE.max(cache.config().changes.max_staleness * 2);
        Ok(Self {
            link: cache.endpoint.own_link(REDIS_PATIENCE.max(cache.endpoint.timeout)).await?,
            names: cache.names.clone(),
            name: name.to_owned(),
            length,
            step: new_token(),
            now_us: 0,
            renewed: Instant::now(),
            reset: false,
        })
    }

    /// The first call, if the lease is free, takes it and empties the record.
    pub async fn renew(&mut self) -> anyhow::Result<()> {
        self.edit(Announce::Nothing, &[]).await
    }

    /// An empty value removes its field. If the record was lost, nothing is edited.
    pub async fn edit(
        &mut self,
        announce: Announce,
        fields: &[(&str, &str)],
    ) -> anyhow::Result<()> {
        let mut call = self.call(&RECORD);
        call.arg(match announce {
            Announce::Nothing => "",
            Announce::NewEpoch => "E",
            Announce::Heartbeat => "B",
            Announce::Election => "L",
        });
        fields.iter().fold(&mut call, |call, (field, value)| call.arg(field).arg(value));
        self.run(&call).await.map(drop)
    }

    pub async fn invalidate(&mut self, keys: &[(Bytes, Bytes)]) -> anyhow::Result<()> {
        for chunk in keys.chunks(MAX_KEYS) {
            let mut call = self.call(&INVALIDATE);
            chunk.iter().fold(&mut call, |call, (name, token)| call.key(name).arg(token));
            self.run(&call).await?;
        }
        Ok(())
    }

    /// Takes the record over as it is, and returns the maps that it vouches for.
    pub async fn succeed(&mut self, predecessor: &str) -> anyhow::Result<HashSet<u64>> {
        let mut call = self.call(&SUCCEED);
        let reply = self.run(call.arg(predecessor)).await?;
        Ok(reply.items().get(2).map(fingerprints).unwrap_or_default())
    }

    fn call(&mut self, script: &'static Script) -> Call {
        let last_step = std::mem::replace(&mut self.step, new_token());
        let mut call = self.names.call(script);
        call.arg(&self.name)
            .number(self.length.as_millis())
            .arg(last_step)
            .arg(&self.step)
            .arg(new_token());
        call
    }

    async fn run(&mut self, call: &Call) -> anyhow::Result<Frame> {
        let reply = call.run(&self.link).await?;
        let [Frame::Integer(state @ (1 | 2)), Frame::Integer(now_us), ..] = reply.items() else {
            bail!(Deposed);
        };
        self.reset |= *state == 2;
        (self.now_us, self.renewed) = (*now_us, Instant::now());
        Ok(reply)
    }
}
