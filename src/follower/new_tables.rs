//! When the stream can be relied on for a table that has joined the publication.
//!
//! A transaction that was open as the table joined may have changed rows that the stream will never
//! carry, so it must end first. In many releases of Postgres, decoding it also leaves the WAL
//! sender believing for good that the table is not published. So the stream then moves to a new
//! sender, on a copy of the slot that starts after that transaction.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::slot::ReplicationConnection;
use super::stream::Stream;
use super::visibility::{Horizon, Snapshot};
use crate::backends::Backends;
use crate::mapping::schema::Schema;
use crate::postgres::statement::{Param, Statement};
use crate::postgres::{Database, DbError};
use crate::sabotage;

const POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct NewTables {
    /// The memberships of the publication whose every change the stream now carries. A membership
    /// names one table's entry in the publication, and changes if the table leaves and returns.
    streamed: HashSet<String>,
    /// Those that were seen without some partition of their table. Their age proves nothing.
    disturbed: HashSet<String>,
    /// Those of the schema that are not streamed yet.
    not_streamed: HashSet<String>,
    schema: Arc<Schema>,
    /// At most one wait, and the memberships that it is for.
    wait: JoinSet<anyhow::Result<Option<Stream>>>,
    waiting: HashSet<String>,
}

impl NewTables {
    pub fn new(streamed: HashSet<String>) -> Self {
        Self { streamed, ..Self::default() }
    }

    pub fn is_streamed(&self, membership: &str) -> bool {
        self.streamed.contains(membership)
    }

    pub fn is_under_way(&self) -> bool {
        !self.not_streamed.is_empty()
    }

    pub fn use_schema(&mut self, schema: &Arc<Schema>) {
        if Arc::ptr_eq(&self.schema, schema) {
            return;
        }
        self.schema = schema.clone();
        self.not_streamed.clear();
        for relation in schema.relations() {
            let table = &relation.table;
            let memberships = table.leaves.iter().filter_map(|leaf| leaf.membership.clone());
            if table.is_published() {
                self.not_streamed.extend(memberships.filter(|m| !self.streamed.contains(m)));
                continue;
            }
            // A partition that loses its row filter comes under its root's membership.
            for membership in memberships {
                self.streamed.remove(&membership);
                self.waiting.remove(&membership);
                self.disturbed.insert(membership);
            }
        }
    }

    /// Takes a step without waiting. The caller must put a stream that it returns in place of
    /// `stream` before it trusts anything more.
    pub fn advance(
        &mut self,
        backends: &Backends,
        stream: &Stream,
    ) -> anyhow::Result<Option<Stream>> {
        if let Some(outcome) = self.wait.try_join_next() {
            let successor =
                outcome?.context("cannot renew the WAL stream for a newly published table")?;
            self.not_streamed.retain(|membership| !self.waiting.contains(membership));
            self.disturbed.retain(|membership| !self.waiting.contains(membership));
            self.streamed.extend(self.waiting.drain());
            return Ok(successor);
        }
        if self.wait.is_empty() && !self.not_streamed.is_empty() {
            self.waiting.clone_from(&self.not_streamed);
            let sender_knows = self.waiting.is_subset(&stream.older_memberships)
                && self.waiting.is_disjoint(&self.disturbed);
            let renews = !sender_knows && sabotage::holds("fresh-sender");
            self.wait
                .spawn(wait_for_new_tables(backends.clone(), renews.then(|| stream.slot.clone())));
        }
        Ok(None)
    }

    /// Frees the second slot, which a successor needs.
    pub fn abandon(&mut self) {
        self.wait = JoinSet::new();
    }
}

async fn wait_for_new_tables(
    backends: Backends,
    slot_to_renew: Option<String>,
) -> anyhow::Result<Option<Stream>> {
    // A failure only puts off trust.
    while outlast_transactions(&backends.databases.control).await.is_err() {
        sleep(POLL).await;
    }
    let Some(slot) = slot_to_renew else { return Ok(None) };
    while wait_until_confirmed(&backends.databases.control, &slot).await.is_err() {
        sleep(POLL).await;
    }
    let postgres = backends.config.get().postgres.clone();
    let copy = ReplicationConnection::connect(&postgres).await?.copy_slot(&slot);
    let copied = timeout(postgres.timeout, copy).await;
    let mut successor = copied.context("no answer within postgres.timeout")??;
    // The sender first rereads old WAL. Meanwhile the old stream keeps the other maps trusted.
    successor.wait_for_transaction().await?;
    Ok(Some(successor))
}

async fn outlast_transactions(database: &Database) -> Result<(), DbError> {
    let horizon = Horizon::take(database).await?;
    while !Snapshot::take(database).await?.has_passed(horizon) {
        sleep(POLL).await;
    }
    Ok(())
}

/// Returns once a copy of the slot would skip every transaction that has committed by now.
async fn wait_until_confirmed(database: &Database, slot: &str) -> Result<(), DbError> {
    let now = Statement::new("SELECT pg_current_wal_insert_lsn()::text", Vec::new());
    let now = database.query(now).await?;
    let position = now.first().and_then(|record| record.text(0)).unwrap_or_default();
    let sql = "SELECT FROM pg_replication_slots \
               WHERE slot_name = $1[1]::name AND confirmed_flush_lsn >= $2[1]::pg_lsn";
    let confirmed = || Statement::new(sql, vec![Param::one(slot), Param::one(position)]);
    while database.query(confirmed()).await?.is_empty() {
        sleep(POLL).await;
    }
    Ok(())
}
