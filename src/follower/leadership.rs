//! The right to edit the trust record, which one proxy has for a limited time. Every call renews
//! it, and fails once another proxy has taken it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use bytes::Bytes;
use futures_util::future::join_all;

use super::scripts::{INVALIDATE, RECORD, SUCCEED, SWEEP};
use crate::backends::Backends;
use crate::redis::{Call, Pause, Script};
use crate::resp::Frame;
use crate::store::notice::Notice;
use crate::store::shards::{Shard, Shards};
use crate::store::{MAX_KEYS, new_token};
use crate::trust::record::fingerprints;

/// A call that times out costs a purge, so the follower waits for Redis far longer than a client
/// would.
const REDIS_PATIENCE: Duration = Duration::from_secs(10);
const SHORTEST_LEADERSHIP: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("another proxy is the follower")]
pub struct Deposed;

pub struct Leadership {
    pub shards: Shards,
    pause: Arc<Pause>,
    name: String,
    length: Duration,
    /// Changes with each call, so that a Redis that has lost calls is noticed.
    step: String,
    sweep_cursors: Vec<Bytes>,
    is_held: bool,
    /// The home shard's time at the last call.
    pub now_us: i64,
    pub renewed: Instant,
    /// Set when Redis has lost the record, and it was started afresh.
    pub reset: bool,
}

impl Leadership {
    pub async fn connect(backends: &Backends, name: &str) -> anyhow::Result<Self> {
        let length = SHORTEST_LEADERSHIP.max(backends.config.get().changes.max_staleness * 2);
        let patience = REDIS_PATIENCE.max(backends.endpoint.timeout);
        let shards = Shards::open(&backends.endpoint, &backends.names, patience, None).await?;
        Ok(Self {
            pause: backends.endpoint.pause.clone(),
            name: name.to_owned(),
            length,
            step: new_token(),
            sweep_cursors: vec!["0".into(); shards.all.len()],
            shards,
            is_held: false,
            now_us: 0,
            renewed: Instant::now(),
            reset: false,
        })
    }

    /// The first call, if the leadership is free, takes it and empties the record.
    pub async fn renew(&mut self) -> anyhow::Result<()> {
        self.edit(None, &[]).await
    }

    /// An empty value removes its field. If the record was lost, nothing is edited.
    pub async fn edit(
        &mut self,
        notice: Option<Notice<'_>>,
        fields: &[(&str, &str)],
    ) -> anyhow::Result<()> {
        let mut calls = self.call_all(&RECORD);
        for call in &mut calls {
            call.argument("notice", notice.map(Notice::letter));
            for (field, value) in fields {
                call.argument("field", field).argument("value", value);
            }
        }
        self.run(&calls).await.map(drop)
    }

    pub async fn invalidate(&mut self, keys: &[(Bytes, Bytes)]) -> anyhow::Result<()> {
        // Every shard gets a call, even one with no keys, since each call moves `step` on.
        for chunk in keys.chunks(MAX_KEYS) {
            let mut calls = self.call_all(&INVALIDATE);
            let split = self.shards.split(chunk.iter().map(|key| (key, self.shards.place(&key.0))));
            for (call, keys) in calls.iter_mut().zip(split) {
                for (name, token) in keys {
                    call.key(name).argument("token", token);
                }
            }
            self.run(&calls).await?;
        }
        Ok(())
    }

    /// Takes the record over as it is, and returns the maps that it trusts.
    pub async fn succeed(&mut self, predecessor: &str) -> anyhow::Result<HashSet<u64>> {
        let mut calls = self.call_all(&SUCCEED);
        for call in &mut calls {
            call.argument("predecessor", predecessor);
        }
        let replies = self.run(&calls).await?;
        let records: Vec<_> = replies.iter().filter_map(|reply| reply.record.as_ref()).collect();
        // The predecessor stopped in the middle of an edit.
        if records.windows(2).any(|pair| pair[0].field("epoch") != pair[1].field("epoch")) {
            self.empty_all().await?;
            return Ok(HashSet::new());
        }
        Ok(records.first().copied().map(fingerprints).unwrap_or_default())
    }

    /// Looks at the next page of each shard's guards.
    pub async fn sweep(&mut self) -> anyhow::Result<()> {
        self.pause.sit_out().await;
        let mut cursors = self.sweep_cursors.iter();
        let sweeps = self.shards.run_on_all(|shard| {
            let mut call = shard.call(&SWEEP);
            call.argument("cursor", cursors.next().map_or(&b"0"[..], |cursor| cursor));
            call
        });
        let next: Option<_> = sweeps.await?.iter().map(|reply| reply.bytes().cloned()).collect();
        self.sweep_cursors = next.context("an odd reply to the sweep script")?;
        Ok(())
    }

    /// One call for each shard. If they start an epoch, it is the same one.
    fn call_all(&mut self, script: &'static Script) -> Vec<Call> {
        let (last_step, epoch) = (std::mem::replace(&mut self.step, new_token()), new_token());
        let call = |shard: &Shard| {
            let mut call = shard.call(script);
            call.argument("follower", &self.name).argument("lease_ms", self.length);
            call.argument("last_step", &last_step).argument("next_step", &self.step);
            call.argument("new_epoch", &epoch);
            call
        };
        self.shards.all.iter().map(call).collect()
    }

    async fn run(&mut self, calls: &[Call]) -> anyhow::Result<Vec<Reply>> {
        let replies = self.send(calls).await?;
        let emptied = replies.iter().filter(|reply| reply.state == State::Emptied).count();
        self.reset |= emptied > 0;
        if (1..replies.len()).contains(&emptied) {
            self.empty_all().await?;
        }
        Ok(replies)
    }

    /// Empties every shard's record. If one shard has lost its own, no other may be relied on.
    async fn empty_all(&mut self) -> anyhow::Result<()> {
        // A step that no record holds makes each shard empty its own.
        self.step = new_token();
        self.reset = true;
        let mut calls = self.call_all(&RECORD);
        for call in &mut calls {
            call.argument("notice", "");
        }
        self.send(&calls).await.map(drop)
    }

    async fn send(&mut self, calls: &[Call]) -> anyhow::Result<Vec<Reply>> {
        self.pause.sit_out().await;
        let mut sending: Vec<_> =
            self.shards.all.iter().zip(calls).map(|(shard, call)| call.run(&shard.link)).collect();
        let mut replies = Vec::<Reply>::new();
        // The home shard decides an election first, so that two proxies cannot each win some
        // shards.
        let others = sending.split_off(if self.is_held { calls.len() } else { 1 });
        for stage in [sending, others] {
            for reply in join_all(stage).await {
                replies.push(Reply::parse(&reply?));
            }
            if replies.iter().any(|reply| reply.state == State::Deposed) {
                bail!(Deposed);
            }
        }
        self.now_us = replies[0].now_us;
        self.renewed = Instant::now();
        self.is_held = true;
        Ok(replies)
    }
}

/// What one shard answers to a script that starts with lua/leadership.lua.
struct Reply {
    state: State,
    now_us: i64,
    /// The trust record, from `succeed` only.
    record: Option<Frame>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Another proxy is the follower.
    Deposed,
    Intact,
    /// The record was not as this follower left it, and has been emptied.
    Emptied,
}

impl Reply {
    fn parse(reply: &Frame) -> Self {
        let number = |nth: usize| reply.items().get(nth).and_then(Frame::integer).unwrap_or(0);
        let state = match number(0) {
            1 => State::Intact,
            2 => State::Emptied,
            _ => State::Deposed,
        };
        Self { state, now_us: number(1), record: reply.items().get(2).cloned() }
    }
}
