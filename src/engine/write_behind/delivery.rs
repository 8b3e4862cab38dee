//! One transaction that takes entries to Postgres.
//!
//! Entries are read only once the transaction holds the drainers' lock, so commits carry ever newer
//! entries, however long a drainer is frozen. They leave the queue only after the commit. Parts
//! that had landed already are left out, and the others are noted as landed in the same commit.

use std::sync::Arc;

use bytes::Bytes;
use metrics::counter;
use tokio::time::Instant;

use super::landed::{self, Landed};
use super::part::{Part, PartId};
use super::pending::{Pending, STAMP, STAMPS, Unsent};
use super::queue::{self, SETTLE, TAKE};
use super::rejection::Asked;
use super::survey::Survey;
use crate::failure::Failure;
use crate::mapping::draft::Draft;
use crate::mapping::map::{Key, Row};
use crate::mapping::schema::Schema;
use crate::mapping::shape::RowChange;
use crate::mapping::slot::Knowledge;
use crate::postgres::sql::Locking;
use crate::postgres::statement::{Param, Statement};
use crate::postgres::{DbError, ErrorKind};
use crate::resp::Frame;
use crate::rows::round::Round;
use crate::rows::transaction::{Transaction, TransactionError, Transactions};
use crate::sabotage;
use crate::store::{Names, new_token};

/// The first key of the drainers' advisory lock.
const LOCK_SPACE: i32 = 0x544c_7762;
/// Locked rows are skipped, but a lock in an index or a foreign key can only be waited for.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = 20";

pub enum Setback {
    /// Another proxy is draining.
    Busy,
    Redis(Failure),
    /// The table of landed parts is missing, or closed to the proxy.
    NoLandedTable,
    /// Postgres, or a whole table, takes no writes now.
    Table(DbError),
    /// One of the entries is the cause.
    Rows(DbError),
}

#[derive(Default)]
pub struct Delivered {
    /// How many keys were settled.
    pub count: usize,
    /// Those of them with a later part that was left for the next delivery.
    pub unfinished: Vec<Key>,
}

struct Taken<'a> {
    key: &'a Key,
    slot: usize,
    stamps: Bytes,
    pending: Pending,
    /// The row as it was locked.
    before: Option<Row>,
    /// The parts to deliver that have not landed before.
    new_parts: Vec<Part>,
}

impl Taken<'_> {
    fn unsent(&self) -> Result<Unsent, String> {
        match &self.pending {
            Pending::Format1(entry) => Ok(entry.unsent()),
            Pending::Format2(_) => Unsent::of_parts(self.key, &self.new_parts, self.before.clone()),
        }
    }

    /// The place in the queue of a part that this delivery leaves there.
    fn left_at(&self) -> Option<i64> {
        self.pending.split_for_delivery().1.map(|part| part.opened_at)
    }

    fn rejection_record(&self, error: &DbError) -> String {
        let asked = match &self.pending {
            Pending::Format1(entry) => Asked::of_values(entry.unsent()),
            Pending::Format2(_) => Asked::of_parts(&self.new_parts),
        };
        asked.record(self.key, &self.stamps[..STAMP], error)
    }
}

fn new_part_ids(taken: &[Taken]) -> Vec<PartId> {
    taken.iter().flat_map(|taken| &taken.new_parts).filter_map(|part| part.id.clone()).collect()
}

/// Starts deliveries.
pub struct Deliveries {
    pub transactions: Arc<Transactions>,
    pub survey: Arc<Survey>,
    pub names: Arc<Names>,
    pub max_backlog: usize,
}

struct Delivery<'a> {
    source: &'a Deliveries,
    transaction: Transaction<'a>,
    taken: Vec<Taken<'a>>,
    /// The queue's clock when the entries were read.
    clock: i64,
    /// How many keys turned out to have no entry.
    gone: usize,
}

impl Deliveries {
    /// With `may_reject` there is one key, and Postgres's refusal settles it too.
    pub async fn attempt(
        &self,
        schema: &Schema,
        keys: &[Key],
        may_reject: bool,
    ) -> Result<Delivered, Setback> {
        if keys.is_empty() {
            return Ok(Delivered::default());
        }
        let deadline = Instant::now() + self.transactions.database.timeout;
        let transaction = self.transactions.start(Draft::new(schema), deadline).await;
        let transaction = transaction.map_err(Setback::Table)?;
        let mut delivery =
            Delivery { source: self, transaction, taken: Vec::new(), clock: 0, gone: 0 };
        let committed = delivery.commit(keys).await;
        delivery.conclude(committed, may_reject).await
    }
}

impl<'a> Delivery<'a> {
    async fn commit(&mut self, keys: &'a [Key]) -> Result<(), Setback> {
        let slots: Vec<_> =
            keys.iter().map(|key| self.transaction.draft.expect_change(key)).collect();
        // The intents come before the entries are read, so that any later write takes away the
        // right to store.
        self.lock().await?;
        self.take(keys, &slots).await.map_err(Setback::Redis)?;
        self.leave_out_landed_parts().await?;
        for taken in &self.taken {
            let Unsent { deletes, cells } =
                taken.unsent().map_err(|cause| Setback::Rows(DbError::rejected(cause)))?;
            let (slot, exists) = (taken.slot, taken.before.is_some());
            match cells {
                Some(cells) if cells.is_empty() && exists && !deletes => {}
                Some(cells) => {
                    self.transaction.draft.change(slot, RowChange::Assign(cells), exists && deletes)
                }
                None if deletes && exists => {
                    self.transaction.draft.change(slot, RowChange::Delete, false)
                }
                None => {}
            }
        }
        let (mut round, ids) = (Round::default(), new_part_ids(&self.taken));
        if !ids.is_empty() {
            round.push(landed::record(&ids, &self.source.names));
        }
        self.transaction.flush(round).await.map_err(|error| self.blame(error))?;
        self.transaction.commit(|| {}).await.map_err(|error| match error {
            TransactionError::Redis(failure) => Setback::Redis(failure),
            TransactionError::Postgres(error) => self.blame(error),
            TransactionError::InDoubt(error) => Setback::Table(error),
        })
    }

    async fn lock(&mut self) -> Result<(), Setback> {
        // Postgres must give up first: only its verdict lets a slow row be told from a dead server.
        let patience = (self.source.transactions.database.timeout / 2).as_millis().max(1);
        let limits = format!("{LOCK_TIMEOUT}; SET LOCAL statement_timeout = {patience}");
        let mut round = self.transaction.first_round(&limits);
        round.push(Statement::new(
            format!("SELECT pg_try_advisory_xact_lock({LOCK_SPACE}, hashtext($1[1]))"),
            vec![Param::one(&self.source.names.channel)],
        ));
        let results = self.transaction.send(&round).await.map_err(Setback::Table)?;
        if !results[1].first().is_some_and(|record| record.is_true(0))
            && sabotage::holds("behind-lock")
        {
            return Err(Setback::Busy);
        }
        let mut round = Round::default();
        round.read(&self.transaction.draft, 0..self.transaction.draft.slots.len(), Locking::Skip);
        self.transaction.send_with_intents(round).await.map_err(|error| match error {
            TransactionError::Redis(failure) => Setback::Redis(failure),
            TransactionError::Postgres(error) | TransactionError::InDoubt(error) => {
                Setback::Table(error)
            }
        })
    }

    /// Leaves out rows that another transaction has locked, and entries of a different map.
    async fn take(&mut self, keys: &'a [Key], slots: &[usize]) -> Result<(), Failure> {
        let mut free: Vec<_> = keys.iter().zip(slots.iter().copied()).collect();
        free.retain(|&(_, slot)| self.transaction.draft.slots[slot].knowledge != Knowledge::Locked);
        if free.is_empty() {
            return Ok(());
        }
        let links = self.source.survey.trust.links()?;
        let connection = self.source.survey.connection.of(&links);
        let mut call = queue::call(&links.home().names, &TAKE);
        call.arg(connection.seen_clock()).arg(new_token());
        free.iter().fold(&mut call, |call, (key, _)| call.key(&key.name));
        let reply = links.home().run(&call).await?;
        let [Frame::Integer(clock), entries] = reply.items() else { return Ok(()) };
        self.clock = *clock;
        connection.note_checked_clock(*clock);
        for ((key, slot), entry) in free.into_iter().zip(entries.items()) {
            match entry.bytes() {
                None => self.gone += 1,
                Some(entry) => {
                    self.taken.extend(Pending::decode(key, entry).map(|pending| Taken {
                        key,
                        slot,
                        stamps: entry.slice(..STAMPS),
                        before: self.transaction.draft.slots[slot].row.clone(),
                        new_parts: pending.split_for_delivery().0.to_vec(),
                        pending,
                    }))
                }
            }
        }
        Ok(())
    }

    /// A drainer may have died after its commit, or Redis may have gone back in time.
    async fn leave_out_landed_parts(&mut self) -> Result<(), Setback> {
        let landed = Landed::among(&new_part_ids(&self.taken), &mut self.transaction.session).await;
        let landed = landed.map_err(|error| match error.suggests_ddl() {
            true => Setback::NoLandedTable,
            false => Setback::Table(error),
        })?;
        for taken in self.taken.iter_mut().filter(|_| sabotage::holds("behind-landed")) {
            taken.new_parts.retain(|part| !part.id.as_ref().is_some_and(|id| landed.contains(id)));
        }
        Ok(())
    }

    /// A full disk or a missing privilege is no reason to give a write up.
    fn blame(&self, error: DbError) -> Setback {
        let has_policies = self.taken.iter().any(|t| t.key.map.lookup.relation.table.row_security);
        match error.kind {
            ErrorKind::Conflict => Setback::Rows(error),
            ErrorKind::Rejected if error.is_about_the_row(has_policies) => Setback::Rows(error),
            _ => Setback::Table(error),
        }
    }

    async fn conclude(
        self,
        committed: Result<(), Setback>,
        may_reject: bool,
    ) -> Result<Delivered, Setback> {
        let Self { source, transaction, taken, clock, gone } = self;
        let error = match &committed {
            Err(Setback::Table(error) | Setback::Rows(error)) => Some(error),
            _ => None,
        };
        let ended = transaction.end(error).await;
        let draft = &ended.draft;
        let rejection = match committed {
            Ok(()) => None,
            Err(Setback::Rows(error))
                if may_reject && (error.kind == ErrorKind::Rejected || error.is_lost_insert()) =>
            {
                Some(error)
            }
            Err(setback) => {
                ended.finish(&[]).await;
                return Err(setback);
            }
        };
        let settled = settle(source, draft, &taken, clock, rejection.as_ref()).await;
        let mut copies = if rejection.is_none() { draft.copies() } else { Vec::new() };
        // The row says nothing of a key whose entry stayed in the queue.
        let delivered: foldhash::HashSet<_> = taken
            .iter()
            .filter(|taken| taken.left_at().is_none())
            .map(|taken| &taken.key.name)
            .collect();
        for (key, copy) in draft.affected().zip(&mut copies) {
            copy.take_if(|_| key.map.queues_writes() && !delivered.contains(&key.name));
        }
        ended.finish(&copies).await;
        settled.map_err(Setback::Redis)?;
        // So that Redis cannot bring the rejected parts back, to land over newer values.
        let ids = new_part_ids(if rejection.is_some() { &taken } else { &[] });
        if !ids.is_empty() {
            landed::record_alone(&source.transactions.database, &ids, &source.names)
                .await
                .map_err(Setback::Table)?;
        }
        let unfinished = taken.iter().filter(|taken| taken.left_at().is_some());
        let unfinished = unfinished.map(|taken| taken.key.clone()).collect();
        Ok(Delivered { count: taken.len() + gone, unfinished })
    }
}

async fn settle(
    source: &Deliveries,
    draft: &Draft<'_>,
    taken: &[Taken<'_>],
    clock: i64,
    rejection: Option<&DbError>,
) -> Result<(), Failure> {
    let Some(first) = taken.first() else { return Ok(()) };
    let links = source.survey.trust.links()?;
    let record = rejection.map(|error| first.rejection_record(error)).unwrap_or_default();
    let mut call = queue::call(&links.home().names, &SETTLE);
    call.number(clock).arg(new_token()).arg(record).number(source.max_backlog);
    for taken @ Taken { key, slot, stamps, pending, before, .. } in taken {
        let row = if rejection.is_some() { before } else { &draft.slots[*slot].row };
        let receipt = pending.receipt(&key.map, row.as_ref(), rejection.is_some());
        let left_at = taken.left_at().map(|place| place.to_string()).unwrap_or_default();
        call.key(&key.name).arg(stamps).arg(receipt).arg(left_at);
    }
    let dropped_record = links.home().run(&call).await?.integer() == Some(1);
    if let Some(error) = rejection {
        counter!("throughline_write_behind_rejections_total").increment(1);
        counter!("throughline_write_behind_dropped_rejections_total")
            .increment(dropped_record.into());
        let [.., kept_in] = links.home().names.queue_keys();
        tracing::error!(
            map = first.key.map.config.key,
            kept_in,
            dropped_record,
            "Postgres rejected a write: {error}"
        );
    }
    Ok(())
}
