//! One proxy's time as the follower: apply the stream, send heartbeats, keep the record true.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use pgwire_replication::ReplicationEvent;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::changes::{Changes, Decoder};
use super::leadership::Leadership;
use super::stream::Stream;
use super::trusted_maps::TrustedMaps;
use super::upkeep::{Heartbeat, check_stream, run_upkeep, warn_of_anothers_publication};
use super::visibility::Snapshot;
use crate::backends::Backends;
use crate::mapping::schema::Schema;
use crate::sabotage;
use crate::store::MAX_KEYS;
use crate::store::notice::Notice;
use crate::trust::heartbeat;
use crate::trust::record::Record;

/// Heartbeats go in several times a second, so a stream that is silent for this long is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const HANDOVER_PATIENCE: Duration = Duration::from_secs(5);
/// Under a steady stream, waiting this long between calls makes them far fewer.
const SHORTEST_ROUND: Duration = Duration::from_millis(2);
const POLL: Duration = Duration::from_millis(20);

pub struct FollowLoop<'a> {
    backends: &'a Backends,
    leadership: &'a mut Leadership,
    /// `None` with `source = "proxy-only"`.
    stream: Option<Stream>,
    trusted_maps: TrustedMaps,
    schema: Arc<Schema>,
    decoder: Decoder,
    as_of_us: i64,
    next_tick: Instant,
    last_event: Instant,
    last_drop: Instant,
    /// Runs as a task, so that a slow Postgres does not delay renewing the leadership.
    upkeep: JoinSet<anyhow::Result<()>>,
}

impl<'a> FollowLoop<'a> {
    pub fn new(
        backends: &'a Backends,
        leadership: &'a mut Leadership,
        stream: Option<Stream>,
        trusted_maps: TrustedMaps,
    ) -> Self {
        let now = Instant::now();
        Self {
            schema: backends.schema.current(),
            backends,
            leadership,
            stream,
            trusted_maps,
            decoder: Decoder::default(),
            as_of_us: 0,
            next_tick: now,
            last_event: now,
            last_drop: now,
            upkeep: JoinSet::new(),
        }
    }

    /// Returns once the proxy is stopping and nobody has taken over.
    pub async fn run(mut self, stop: &CancellationToken) -> anyhow::Result<()> {
        let out_of_patience = async {
            stop.cancelled().await;
            sleep(HANDOVER_PATIENCE).await;
        };
        tokio::select! {
            outcome = self.follow_and_hand_over(stop) => outcome,
            () = out_of_patience => Ok(()),
        }
    }

    async fn follow_and_hand_over(&mut self, stop: &CancellationToken) -> anyhow::Result<()> {
        self.initialise_record().await?;
        if self.stream.is_some() {
            warn_of_anothers_publication(self.backends).await;
        }
        while !stop.is_cancelled() {
            self.renew_stream_if_needed().await?;
            self.round(stop).await?;
        }
        self.trusted_maps.new_tables.abandon();
        if self.stream.is_some() {
            self.leadership.edit(Some(Notice::Election), &[("handover", "1")]).await?;
            // The slot must live until it is copied. The successor ends this by taking the
            // leadership.
            while self.leadership.shards.count_proxies().await? > 1 {
                self.next_tick = self.next_tick.min(Instant::now() + POLL);
                self.round(&CancellationToken::new()).await?;
            }
        }
        Ok(())
    }

    /// Fills in what a new or lost record lacks.
    async fn initialise_record(&mut self) -> anyhow::Result<()> {
        let slot = self.stream.as_ref().map_or("", |stream| &stream.slot);
        let bound = self.backends.config.get().changes.max_staleness.as_micros().to_string();
        self.leadership.edit(None, &[("slot", slot), ("max_staleness", &bound)]).await?;
        let record = Record::read(&self.leadership.shards).await?;
        // The next follower's slot waits for the writes that began under the old layout.
        ensure!(!record.is_moving, "the Cluster is resharding or failing over");
        self.decoder.scope = heartbeat::scope(&record.identity, &self.backends.names.channel);
        self.as_of_us = record.as_of_us;
        self.next_tick = Instant::now();
        Ok(())
    }

    /// Moves to a new stream where a newly published table needs one. It repeats a little of the
    /// old.
    async fn renew_stream_if_needed(&mut self) -> anyhow::Result<()> {
        let Some(stream) = &self.stream else { return Ok(()) };
        self.trusted_maps.new_tables.use_schema(&self.schema);
        let Some(successor) = self.trusted_maps.new_tables.advance(self.backends, stream)? else {
            return Ok(());
        };
        // Upkeep that is under way would take the loss of the old slot for a failover.
        self.upkeep.shutdown().await;
        self.leadership.edit(None, &[("slot", &successor.slot)]).await?;
        self.stream = Some(successor);
        self.decoder.start_over();
        tracing::info!("renewed the WAL stream for a newly published table");
        Ok(())
    }

    async fn round(&mut self, stop: &CancellationToken) -> anyhow::Result<()> {
        if std::mem::take(&mut self.leadership.reset) {
            self.trusted_maps.forget();
            self.initialise_record().await?;
        }
        while let Some(outcome) = self.upkeep.try_join_next() {
            outcome??;
        }
        if Instant::now() >= self.next_tick {
            self.tick().await?;
        }
        self.follow_schema().await?;
        let wake = if self.trusted_maps.is_purging() || self.leadership.reset {
            None
        } else if self.trusted_maps.new_tables.is_under_way() {
            Some(self.next_tick.min(Instant::now() + POLL))
        } else {
            Some(self.next_tick)
        };
        let changes = self.receive(wake, stop).await?;
        self.apply(changes).await
    }

    async fn follow_schema(&mut self) -> anyhow::Result<()> {
        let before = std::mem::replace(&mut self.schema, self.backends.schema.current());
        // Writers that did not know of a trigger have stored rows of any table as if it had not
        // run.
        if !Arc::ptr_eq(&before, &self.schema) && self.schema.gained_side_effects_since(&before) {
            self.trusted_maps.withdraw(self.leadership, |_| true).await?;
        }
        self.decoder.use_schema(&self.schema);
        self.trusted_maps.advance(self.backends, self.leadership, &self.schema).await
    }

    async fn tick(&mut self) -> anyhow::Result<()> {
        self.next_tick = Instant::now() + self.backends.config.get().changes.heartbeat_interval();
        self.leadership.renew().await?;
        if self.as_of_us > self.leadership.now_us {
            // Redis's clock was set back, and no heartbeat would count until it had caught up.
            self.as_of_us = 0;
        }
        self.leadership.sweep().await?;
        if self.upkeep.is_empty() {
            let heartbeat = self.stream.as_ref().map(|stream| Heartbeat {
                slot: stream.slot.clone(),
                scope: self.decoder.scope.clone(),
                redis_time_us: self.leadership.now_us,
            });
            self.upkeep.spawn(run_upkeep(self.backends.clone(), heartbeat));
        }
        Ok(())
    }

    /// Takes what the stream has, waiting until `wake` for the first of it.
    async fn receive(
        &mut self,
        wake: Option<Instant>,
        stop: &CancellationToken,
    ) -> anyhow::Result<Changes> {
        let mut changes = Changes::default();
        let idle = async {
            let Some(wake) = wake else { return };
            tokio::select! {
                () = sleep_until(wake) => {}
                () = stop.cancelled() => {}
                // A flush removes the record, which need not wait for the next tick.
                () = self.backends.trust.record_lost() => self.next_tick = Instant::now(),
            }
        };
        let Some(stream) = &mut self.stream else {
            idle.await;
            return Ok(changes);
        };
        let mut next = tokio::select! {
            biased;
            event = stream.next() => Some(event),
            () = idle => None,
        };
        if next.is_some() && self.last_drop.elapsed() < SHORTEST_ROUND {
            sleep_until(self.last_drop + SHORTEST_ROUND).await;
        }
        let mut budget = 4 * MAX_KEYS;
        while let Some(event) = next.take() {
            let event = event?;
            if !matches!(event, ReplicationEvent::KeepAlive { reply_requested: true, .. }) {
                self.last_event = Instant::now();
            }
            self.decoder.decode(event, &mut changes)?;
            budget -= 1;
            if !changes.is_full() && budget > 0 {
                next = stream.next_if_ready();
            }
        }
        ensure!(self.last_event.elapsed() < LONGEST_SILENCE, "the WAL stream has gone silent");
        Ok(changes)
    }

    async fn apply(&mut self, changes: Changes) -> anyhow::Result<()> {
        // A change that affects no map yet must also show before a later heartbeat counts.
        if !changes.xids.is_empty() {
            // A full batch means a backlog, so the next round does not wait for more to gather.
            if !changes.is_full() {
                self.last_drop = Instant::now();
            }
            self.wait_until_visible(&changes.xids).await?;
            let listener = &self.trusted_maps.listener;
            if self.schema.maps().any(|map| listener.listens_to(map)) {
                let keys: Vec<_> =
                    changes.keys.keys().filter_map(|name| self.schema.key(name)).collect();
                listener.changed(&self.leadership.shards, &keys).await?;
            }
            self.leadership.invalidate(&changes.keys.into_iter().collect::<Vec<_>>()).await?;
        }
        self.trusted_maps
            .withdraw(self.leadership, |map| changes.maps_to_purge.contains(&map))
            .await?;
        let Some((stream, (at_us, position))) = self.stream.as_ref().zip(changes.heartbeat) else {
            return Ok(());
        };
        // Only heartbeats are confirmed. The follower sends none once Postgres may count it as a
        // synchronous standby, so it does not pass for one.
        stream.confirm(position);
        // DDL streams nothing, so a heartbeat counts only if the catalog has been read since.
        if at_us > self.as_of_us && self.backends.schema.rebind().await.is_ok() {
            self.follow_schema().await?;
            self.as_of_us = at_us;
            self.leadership.edit(Some(Notice::Heartbeat), &[("as_of", &at_us.to_string())]).await?;
        }
        Ok(())
    }

    /// Lasts as long as a synchronous standby takes. Meanwhile no heartbeat passes, so trust
    /// lapses.
    async fn wait_until_visible(&mut self, xids: &[u32]) -> anyhow::Result<()> {
        let (started, mut failures) = (Instant::now(), 0);
        while sabotage::holds("visibility") {
            match Snapshot::take(&self.backends.databases.control).await {
                Ok(snapshot) if xids.iter().all(|&xid| snapshot.shows(xid)) => break,
                Ok(_) => failures = 0,
                Err(error) if failures == 3 => bail!("Postgres: {error}"),
                Err(_) => failures += 1,
            }
            if started.elapsed() > SHORTEST_ROUND {
                sleep((started.elapsed() / 4).min(POLL)).await;
            }
            if self.leadership.renewed.elapsed()
                > self.backends.config.get().changes.heartbeat_interval()
            {
                self.leadership.renew().await?;
                check_stream(self.backends, self.stream.as_ref().map_or("", |stream| &stream.slot))
                    .await?;
            }
        }
        self.last_event = Instant::now();
        Ok(())
    }
}
