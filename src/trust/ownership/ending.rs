//! Ends the claims of maps that no proxy has any more, so that their keys are plain Redis again.
//!
//! This needs neither Postgres nor a map, so it is not left to the follower, of which there may be
//! none. Any proxy that lacks a claimed map offers to time it, and one of them does.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::claims::{Ownership, UnheldClaims};
use super::fields::{ABANDONED_AFTER, ClaimField};
use crate::config::PlainKeys;
use crate::mapping::claim::Claim;
use crate::redis::{Call, RedisError};
use crate::resp::Frame;
use crate::sabotage;
use crate::store::key_scan::NameScan;
use crate::store::scripts::scripts;
use crate::store::shards::{Shard, Shards};
use crate::store::{MAX_KEYS, new_token};
use crate::trust::fleet::has_older_proxies;

scripts! {
    WATCH_CLAIMS = "watch_claims", " flags=allow-oom";
    END_CLAIMS = "end_claims", " flags=allow-oom";
}

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub async fn end_abandoned_claims(ownership: Arc<Ownership>) {
    let mut watch = ClaimTimer { name: format!("proxy {}", new_token()), has_warned: false };
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        if let Ok(links) = ownership.trust.links()
            && !ownership.endpoint.pause.is_on()
            && let Err(error) = watch.look(&ownership, &links.shards).await
        {
            tracing::debug!("cannot watch the claims: Redis: {error}");
        }
    }
}

struct ClaimTimer {
    name: String,
    /// Whether the log has said that queued writes keep a claim.
    has_warned: bool,
}

impl ClaimTimer {
    async fn look(&mut self, ownership: &Ownership, shards: &Shards) -> Result<(), RedisError> {
        let Some(UnheldClaims { lacked, recorded, plain_keys }) = ownership.unheld_claims() else {
            return Ok(());
        };
        let abandoned = self.abandoned(shards.home(), &lacked).await?;
        let (entries, staying) = recorded.into_iter().partition(|e| abandoned.contains(&e.field));
        let mut ending = AbandonedClaims { entries, staying, plain_keys };
        let queued = ending.keep_those_with_queued_writes(shards.home()).await?;
        if !self.has_warned
            && let Some(key) = &queued
        {
            tracing::warn!(
                "writes are queued under '{key}', but no proxy has that map; its keys stay \
                 claimed until a proxy with the map has drained them"
            );
        }
        self.has_warned = queued.is_some();
        ending.carry_out(shards).await
    }

    async fn abandoned(
        &self,
        home: &Shard,
        lacked: &[String],
    ) -> Result<HashSet<String>, RedisError> {
        // Proxies of the first release do not announce their maps, so they may have any. If Redis
        // will not count them, the worst is that they find their claim gone and put it back.
        let restart = match has_older_proxies(home).await {
            Err(RedisError::Refused(_)) => false,
            answer => answer? && sabotage::holds("claim-older-proxies"),
        };
        let mut call = home.call(&WATCH_CLAIMS);
        call.key(&home.names.owned).argument("life_ms", ABANDONED_AFTER);
        call.argument("proxy", &self.name).argument("restart", restart);
        for field in lacked {
            call.argument("field", field);
        }
        let reply = home.run(&call).await?;
        Ok(reply.items().iter().filter_map(Frame::text).map(str::to_owned).collect())
    }
}

struct AbandonedClaims {
    entries: Vec<ClaimField>,
    staying: Vec<ClaimField>,
    plain_keys: PlainKeys,
}

impl AbandonedClaims {
    /// Returns the key pattern of one claim that it has kept.
    async fn keep_those_with_queued_writes(
        &mut self,
        home: &Shard,
    ) -> Result<Option<String>, RedisError> {
        let mut kept = None;
        for claim in self.claims_to_purge() {
            if self.has_queued_write(home, &claim).await? && sabotage::holds("claim-queued") {
                let signature = claim.pattern.signature();
                self.staying.extend(self.entries.extract_if(.., |e| e.signature == signature));
                kept = Some(claim.key);
            }
        }
        Ok(kept)
    }

    async fn has_queued_write(&self, home: &Shard, claim: &Claim) -> Result<bool, RedisError> {
        let [_, pending, ..] = home.names.queue_keys();
        let (glob, mut cursor) = (claim.pattern.glob(), "0".to_owned());
        loop {
            let scan = ["HSCAN", &pending, &cursor, "MATCH", &glob, "COUNT", "1000"];
            let reply = home.link.call(&scan).await?;
            let [next, entries] = reply.items() else {
                return Err(RedisError::unavailable("an odd reply to HSCAN"));
            };
            let mut names = entries.items().iter().step_by(2).filter_map(Frame::bytes);
            if names.any(|name| claim.pattern.matches_across_colons(name) && !self.stays(name)) {
                return Ok(true);
            }
            match next.text() {
                None | Some("0") => return Ok(false),
                Some(next) => cursor = next.to_owned(),
            }
        }
    }

    /// Leaves out bare signatures, which the first release wrote. It never ended a claim, so such a
    /// pattern's keys may have been plain ones for months.
    fn claims_to_purge(&self) -> Vec<Claim> {
        let lives_on = |claim: &Claim| claims(&self.staying).any(|other| other.includes(claim));
        claims(&self.entries).filter(|claim| !lives_on(claim)).cloned().collect()
    }

    fn stays(&self, key: &[u8]) -> bool {
        claims(&self.staying).any(|claim| claim.takes(key))
    }

    fn is_plain(&self, key: &[u8]) -> bool {
        let mut all = claims(&self.entries).chain(claims(&self.staying));
        self.plain_keys.contains(key) || all.any(|claim| claim.plain_keys.contains(key))
    }

    /// Stops early if a proxy announces one of the claims meanwhile.
    async fn carry_out(&self, shards: &Shards) -> Result<(), RedisError> {
        if self.entries.is_empty() {
            return Ok(());
        }
        let purged = self.claims_to_purge();
        let mut scan = NameScan::new(purged.iter().map(|claim| &claim.pattern));
        while let Some((shard, mut names)) = scan.page(shards).await? {
            let is_taken = |name: &Bytes| purged.iter().any(|claim| claim.takes(name));
            names.retain(|name| is_taken(name) && !self.stays(name) && !self.is_plain(name));
            for names in names.chunks(MAX_KEYS) {
                let mut call = self.call(shard, "purge");
                call.keys(names);
                if !is_still_abandoned(&shard.run(&call).await?) {
                    return Ok(());
                }
            }
        }
        let ended = shards.run_on_all(|shard| self.call(shard, "end")).await?;
        if ended.iter().all(is_still_abandoned) {
            for Claim { key, .. } in &purged {
                tracing::info!("no proxy has the map '{key}' any more; its claim has ended");
            }
        }
        Ok(())
    }

    fn call(&self, shard: &Shard, step: &str) -> Call {
        let mut call = shard.call(&END_CLAIMS);
        call.key(&shard.names.owned).argument("life_ms", ABANDONED_AFTER).argument("step", step);
        for ClaimField { field, claim, .. } in &self.entries {
            call.argument("field", field)
                .argument("pattern", claim.as_ref().map(|claim| &claim.key));
        }
        call
    }
}

/// Reads the reply of lua/end_claims.lua.
fn is_still_abandoned(reply: &Frame) -> bool {
    *reply == Frame::Integer(1)
}

fn claims(entries: &[ClaimField]) -> impl Iterator<Item = &Claim> {
    entries.iter().filter_map(|entry| entry.claim.as_ref())
}
