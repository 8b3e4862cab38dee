//! One proxy's time as the follower: apply the stream, send heartbeats, keep the record true.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use pgwire_replication::ReplicationEvent;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::beat::{Heartbeat, beat, check_stream, warn_of_anothers_publication};
use super::changes::{Changes, Decoder};
use super::lease::Lease;
use super::stream::Stream;
use super::visibility::Snapshot;
use super::vouching::Vouching;
use crate::backends::Backends;
use crate::mapping::schema::Schema;
use crate::sabotage;
use crate::store::notice::Notice;
use crate::store::scripts::MAX_KEYS;
use crate::trust::heartbeat;
use crate::trust::record::Record;

/// Heartbeats go in several times a second, so a stream that is silent for this long is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const HANDOVER_PATIENCE: Duration = Duration::from_secs(5);
/// Under a steady stream, waiting this long between calls makes them far fewer.
const SHORTEST_ROUND: Duration = Duration::from_millis(2);
const POLL: Duration = Duration::from_millis(20);

pub struct Term<'a> {
    backends: &'a Backends,
    lease: &'a mut Lease,
    /// `None` with `source = "proxy-only"`.
    stream: Option<Stream>,
    vouching: Vouching,
    schema: Arc<Schema>,
    decoder: Decoder,
    as_of_us: i64,
    next_beat: Instant,
    last_event: Instant,
    last_drop: Instant,
    /// Postgres may be slow, and the lease must not wait for it.
    beat: JoinSet<anyhow::Result<()>>,
}

impl<'a> Term<'a> {
    pub fn new(
        backends: &'a Backends,
        lease: &'a mut Lease,
        stream: Option<Stream>,
        vouching: Vouching,
    ) -> Self {
        let now = Instant::now();
        Self {
            schema: backends.schema.current(),
            backends,
            lease,
            stream,
            vouching,
            decoder: Decoder::default(),
            as_of_us: 0,
            next_beat: now,
            last_event: now,
            last_drop: now,
            beat: JoinSet::new(),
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
        self.introduce().await?;
        if self.stream.is_some() {
            warn_of_anothers_publication(self.backends).await;
        }
        while !stop.is_cancelled() {
            self.settle().await?;
            self.round(stop).await?;
        }
        self.vouching.settling.abandon();
        if self.stream.is_some() {
            self.lease.edit(Some(Notice::Election), &[("handover", "1")]).await?;
            // The slot must live until it is copied. The heir ends this by taking the lease.
            while self.lease.shards.count_proxies().await? > 1 {
                self.next_beat = self.next_beat.min(Instant::now() + POLL);
                self.round(&CancellationToken::new()).await?;
            }
        }
        Ok(())
    }

    /// Fills in what a new or lost record lacks.
    async fn introduce(&mut self) -> anyhow::Result<()> {
        let slot = self.stream.as_ref().map_or("", |stream| &stream.slot);
        let bound = self.backends.config.get().changes.max_staleness.as_micros().to_string();
        self.lease.edit(None, &[("slot", slot), ("max_staleness", &bound)]).await?;
        let record = Record::read(&self.lease.shards).await?;
        // The next term's slot waits for the writes that began under the old layout.
        ensure!(!record.is_moving, "the Cluster is resharding or failing over");
        self.decoder.scope = heartbeat::scope(&record.identity, &self.backends.names.channel);
        (self.as_of_us, self.next_beat) = (record.as_of_us, Instant::now());
        Ok(())
    }

    /// Moves to a new stream where a newly published table needs one. It repeats a little of the old.
    async fn settle(&mut self) -> anyhow::Result<()> {
        let Some(stream) = &self.stream else { return Ok(()) };
        self.vouching.settling.use_schema(&self.schema);
        let Some(successor) = self.vouching.settling.advance(self.backends, stream)? else {
            return Ok(());
        };
        // A beat that is under way would take the loss of the old slot for a failover.
        self.beat.shutdown().await;
        self.lease.edit(None, &[("slot", &successor.slot)]).await?;
        self.stream = Some(successor);
        self.decoder.start_over();
        tracing::info!("renewed the WAL stream for a newly published table");
        Ok(())
    }

    async fn round(&mut self, stop: &CancellationToken) -> anyhow::Result<()> {
        if std::mem::take(&mut self.lease.reset) {
            self.vouching.forget();
            self.introduce().await?;
        }
        while let Some(outcome) = self.beat.try_join_next() {
            outcome??;
        }
        if Instant::now() >= self.next_beat {
            self.tick().await?;
        }
        self.follow_schema().await?;
        let wake = match () {
            () if self.vouching.is_purging() || self.lease.reset => None,
            () if self.vouching.settling.is_under_way() => {
                Some(self.next_beat.min(Instant::now() + POLL))
            }
            () => Some(self.next_beat),
        };
        let changes = self.receive(wake, stop).await?;
        self.apply(changes).await
    }

    async fn follow_schema(&mut self) -> anyhow::Result<()> {
        let before = std::mem::replace(&mut self.schema, self.backends.schema.current());
        // Writers that did not know of a trigger have stored rows of any table as if it had not run.
        if !Arc::ptr_eq(&before, &self.schema) && self.schema.gained_side_effects_since(&before) {
            self.vouching.withdraw(self.lease, |_| true).await?;
        }
        self.decoder.use_schema(&self.schema);
        self.vouching.advance(self.backends, self.lease, &self.schema).await
    }

    async fn tick(&mut self) -> anyhow::Result<()> {
        self.next_beat = Instant::now() + self.backends.config.get().changes.heartbeat_interval();
        self.lease.renew().await?;
        if self.as_of_us > self.lease.now_us {
            // Redis's clock was set back, and no heartbeat would count until it had caught up.
            self.as_of_us = 0;
        }
        self.lease.sweep().await?;
        if self.beat.is_empty() {
            let heartbeat = self.stream.as_ref().map(|stream| Heartbeat {
                slot: stream.slot.clone(),
                scope: self.decoder.scope.clone(),
                redis_time_us: self.lease.now_us,
            });
            self.beat.spawn(beat(self.backends.clone(), heartbeat));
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
                // A flush shows as a new reading, and need not wait for the next tick.
                () = self.backends.trust.record_lost() => self.next_beat = Instant::now(),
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
            // A full batch means a backlog, which is no time to linger.
            if !changes.is_full() {
                self.last_drop = Instant::now();
            }
            self.wait_until_visible(&changes.xids).await?;
            let listener = &self.vouching.listener;
            if self.schema.maps().any(|map| listener.listens_to(map)) {
                let keys: Vec<_> =
                    changes.keys.keys().filter_map(|name| self.schema.key(name)).collect();
                listener.changed(&self.lease.shards, &keys).await?;
            }
            self.lease.invalidate(&changes.keys.into_iter().collect::<Vec<_>>()).await?;
        }
        self.vouching.withdraw(self.lease, |map| changes.spoiled.contains(&map)).await?;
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
            self.lease.edit(Some(Notice::Heartbeat), &[("as_of", &at_us.to_string())]).await?;
        }
        Ok(())
    }

    /// Lasts as long as a synchronous standby takes. Meanwhile no heartbeat passes, so trust lapses.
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
            if self.lease.renewed.elapsed()
                > self.backends.config.get().changes.heartbeat_interval()
            {
                self.lease.renew().await?;
                check_stream(self.backends, self.stream.as_ref().map_or("", |stream| &stream.slot))
                    .await?;
            }
        }
        self.last_event = Instant::now();
        Ok(())
    }
}
