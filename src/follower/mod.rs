//! The follower: one elected proxy reads the WAL and drops the keys of changed rows.

mod changes;
mod follow_loop;
mod leadership;
mod new_tables;
pub mod pgoutput;
mod scripts;
mod slot;
mod stream;
mod trusted_maps;
mod upkeep;
mod visibility;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{anyhow, bail};
use tokio_util::sync::CancellationToken;

use self::follow_loop::FollowLoop;
use self::leadership::{Deposed, Leadership};
pub use self::slot::ReplicationConnection;
use self::stream::Stream;
use self::trusted_maps::TrustedMaps;
use self::upkeep::report_follow_error;
use crate::backends::Backends;
use crate::config::Source;
use crate::copies::evictor::ChangeListener;
use crate::postgres::{DbError, publication};
use crate::resp::Frame;
use crate::sabotage;
use crate::store::new_token;
use crate::store::notice::Notice;
use crate::trust::record::Record;

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Follower {
    backends: Backends,
    listener: Arc<dyn ChangeListener>,
    name: String,
    leading: AtomicBool,
    /// Its last replication connection failed to open.
    last_connect_failed: AtomicBool,
}

impl Follower {
    pub fn new(backends: Backends, listener: Arc<dyn ChangeListener>) -> Self {
        Self {
            backends,
            listener,
            name: new_token(),
            leading: AtomicBool::new(false),
            last_connect_failed: AtomicBool::new(false),
        }
    }

    pub fn is_leading(&self) -> bool {
        self.leading.load(Relaxed)
    }

    /// Tries to become the follower whenever there is none. After `stop`, hands over and returns.
    pub async fn run(&self, stop: CancellationToken) {
        let mut pause = SHORTEST_PAUSE;
        while let Some(record) = stop.run_until_cancelled(self.wait_for_vacancy()).await {
            let started = std::time::Instant::now();
            let outcome = self.serve(&record, &stop).await;
            if self.leading.swap(false, Relaxed) {
                tracing::info!("no longer the follower");
            }
            match outcome {
                Err(error) if !error.is::<Deposed>() => {
                    report_follow_error(&self.backends, Some(format!("{error:#}")))
                }
                _ => report_follow_error(&self.backends, None),
            }
            pause = if started.elapsed() > 5 * LONGEST_PAUSE {
                SHORTEST_PAUSE
            } else {
                (pause * 2).min(LONGEST_PAUSE)
            };
            self.backends.trust.reread();
            stop.run_until_cancelled(tokio::time::sleep(
                pause.mul_f64(0.5 + fastrand::f64() / 2.0),
            ))
            .await;
        }
    }

    async fn wait_for_vacancy(&self) -> Arc<Record> {
        let (backends, mut records) = (&self.backends, self.backends.trust.record_updates());
        loop {
            if let Ok(record) = &*records.borrow_and_update()
                && (!record.has_leader()
                    || record.handing_over
                    || record.leader.as_ref() == Some(&self.name))
                && backends.schema.current().maps().any(|map| backends.trust.owns(map))
            {
                return record.clone();
            }
            let _ = records.changed().await;
        }
    }

    async fn serve(&self, record: &Record, stop: &CancellationToken) -> anyhow::Result<()> {
        let mut leadership = Leadership::connect(&self.backends, &self.name).await?;
        let outcome = async {
            let Some(taken) =
                stop.run_until_cancelled(self.become_follower(&mut leadership, record)).await
            else {
                return Ok(());
            };
            let (stream, inherited) = taken?;
            tracing::info!(inherited = !inherited.is_empty(), "now the follower");
            report_follow_error(&self.backends, None);
            let trusted_maps = TrustedMaps::new(
                stream.is_some(),
                inherited,
                &self.backends.schema.current(),
                self.listener.clone(),
            );
            FollowLoop::new(&self.backends, &mut leadership, stream, trusted_maps).run(stop).await
        }
        .await;
        if self.is_leading() {
            // The next follower need not wait for the leadership to run out. Until then, the record
            // is true as far as its last heartbeat.
            let vacate = [("lease_until", "0"), ("handover", ""), ("heir", "")];
            // If a successor has taken one shard's record, it needs `handover` on the others too.
            let deposed = outcome.as_ref().is_err_and(anyhow::Error::is::<Deposed>);
            let _ = leadership
                .edit(Some(Notice::Election), if deposed { &vacate[..1] } else { &vacate })
                .await;
        }
        outcome
    }

    /// Returns the stream, and the maps that need no purge.
    async fn become_follower(
        &self,
        leadership: &mut Leadership,
        record: &Record,
    ) -> anyhow::Result<(Option<Stream>, HashSet<u64>)> {
        let predecessor = record.leader.as_deref().unwrap_or_default();
        if self.backends.config.get().changes.source == Source::ProxyOnly {
            let inherited = leadership.succeed(predecessor).await.unwrap_or_default();
            leadership.renew().await?;
            self.leading.store(true, Relaxed);
            return Ok((None, inherited));
        }
        self.prepare_postgres().await?;
        if self.last_connect_failed.load(Relaxed) {
            // Test the connection first, so as not to keep the role from a proxy that can connect.
            self.connect().await?;
        }
        if let Some(slot) =
            record.slot.as_ref().filter(|_| record.handing_over && record.has_leader())
        {
            // Only one successor may sign the record's `heir` field, since each would take a slot
            // and a WAL sender.
            let home = leadership.shards.home();
            if home.link.call(&["HSETNX", &home.names.trust, "heir", &self.name]).await?
                != Frame::Integer(1)
            {
                bail!(Deposed);
            }
            let stream = self.connect().await?.copy_slot(slot).await?;
            let inherited = leadership.succeed(predecessor).await?;
            self.leading.store(true, Relaxed);
            return Ok((Some(stream), inherited));
        }
        leadership.renew().await?;
        self.leading.store(true, Relaxed);
        let open = async { self.connect().await?.create_slot(record.slot.as_deref()).await };
        let mut open = std::pin::pin!(open);
        loop {
            if let Ok(stream) = tokio::time::timeout(
                self.backends.config.get().changes.heartbeat_interval(),
                &mut open,
            )
            .await
            {
                let believed =
                    record.fingerprints.iter().filter(|_| !sabotage::holds("redis-identity"));
                return Ok((Some(stream?), believed.copied().collect()));
            }
            report_follow_error(
                &self.backends,
                Some("the new slot waits for running transactions to end".into()),
            );
            leadership.renew().await?;
            upkeep::refuse_to_be_a_standby(&self.backends).await?;
        }
    }

    async fn connect(&self) -> anyhow::Result<ReplicationConnection> {
        let postgres = self.backends.config.get().postgres.clone();
        let opening = ReplicationConnection::connect(&postgres).await;
        self.last_connect_failed.store(opening.is_err(), Relaxed);
        opening
    }

    /// Fails if this proxy could not follow, so that it leaves the role to one that can.
    async fn prepare_postgres(&self) -> anyhow::Result<()> {
        let postgres = |error| anyhow!("Postgres: {error}");
        if let Some(hazard) =
            publication::standby_hazard(&self.backends.databases.control).await.map_err(postgres)?
        {
            bail!(hazard);
        }
        match prepare_to_follow(&self.backends).await.map_err(postgres)?.as_slice() {
            [] => Ok(()),
            faults => bail!(faults.join("\n")),
        }
    }
}

/// Publishes the mapped tables, unless something else is missing. Returns each fault and its fix.
pub async fn prepare_to_follow(backends: &Backends) -> Result<Vec<String>, DbError> {
    let postgres = backends.config.get().postgres.clone();
    let role = postgres.replication_role();
    let mut faults = publication::missing_prerequisites(&backends.databases.control, role).await?;
    // Setting the publication's options and adding tables are two steps.
    for _ in 0..3 {
        let schema = backends.schema.rebind().await?;
        if !faults.is_empty()
            || schema.relations().iter().all(|relation| relation.table.is_published())
        {
            break;
        }
        faults.extend(
            publication::publish(&backends.databases.control, &schema, &postgres.publication)
                .await?
                .err(),
        );
    }
    Ok(faults)
}
