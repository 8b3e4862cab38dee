//! One transaction that takes entries to Postgres.
//!
//! Entries are read only once the transaction holds the drainers' lock, so commits carry ever newer
//! entries, however long a drainer is frozen. They leave the queue only after the commit. Parts
//! that had landed already are left out, and the others are noted as landed in the same commit.

use std::sync::Arc;

use bytes::Bytes;
use indexmap::IndexMap;
use metrics::counter;
use tokio::time::Instant;

use super::entry::QueueEntry;
use super::format::{RowWrite, STAMP, STAMPS};
use super::landed::{self, Landed};
use super::monitor::QueueMonitor;
use super::part::{Part, PartId, combined_write};
use super::queue::{self, SETTLE, TAKE};
use super::rejection::RejectedWrites;
use crate::failure::Failure;
use crate::mapping::map::{Key, Row};
use crate::mapping::row_set::RowSet;
use crate::mapping::row_state::RowStatus;
use crate::mapping::schema::Schema;
use crate::mapping::shape::RowChange;
use crate::postgres::sql::Locking;
use crate::postgres::statement::{Param, Statement};
use crate::postgres::{DbError, ErrorKind};
use crate::resp::Frame;
use crate::rows::LiveSchema;
use crate::rows::round_trip::RoundTrip;
use crate::rows::transaction::{Transaction, TransactionError, Transactions};
use crate::sabotage;
use crate::store::{Names, new_token};

/// The first key of the drainers' advisory lock.
const LOCK_SPACE: i32 = 0x544c_7762;
/// Locked rows are skipped, but a lock in an index or a foreign key can only be waited for.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = 20";

/// Why a delivery did not settle its entries.
pub enum DeliveryError {
    /// Another proxy is draining, or the maps have just changed.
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

struct TakenEntry<'a> {
    key: &'a Key,
    index: usize,
    stamps: Bytes,
    pending: QueueEntry,
    /// The row without this entry's writes.
    before: Option<Row>,
    /// The parts to deliver that have not landed before.
    new_parts: Vec<Part>,
}

impl TakenEntry<'_> {
    fn unsent(&self) -> Result<RowWrite, DeliveryError> {
        match &self.pending {
            QueueEntry::Format1(entry) => Ok(entry.unsent()),
            QueueEntry::Format2(_) => {
                combined_write(self.key, &self.new_parts, self.before.clone())
                    .map_err(|cause| DeliveryError::Rows(DbError::rejected(cause)))
            }
        }
    }

    fn apply(&mut self, row_set: &mut RowSet) -> Result<(), DeliveryError> {
        self.before.clone_from(&row_set.states[self.index].row);
        let RowWrite { deletes, cells } = self.unsent()?;
        let exists = self.before.is_some();
        match cells {
            Some(cells) if cells.is_empty() && exists && !deletes => {}
            Some(cells) => row_set.change(self.index, RowChange::Assign(cells), exists && deletes),
            None if deletes && exists => row_set.change(self.index, RowChange::Delete, false),
            None => {}
        }
        Ok(())
    }

    /// The place in the queue of a part that this delivery leaves there.
    fn left_at(&self) -> Option<i64> {
        self.pending.split_for_delivery().1.map(|part| part.opened_at)
    }

    fn rejection_record(&self, error: &DbError) -> String {
        let writes = match &self.pending {
            QueueEntry::Format1(entry) => RejectedWrites::of_values(entry.unsent()),
            QueueEntry::Format2(_) => RejectedWrites::of_parts(&self.new_parts),
        };
        writes.record(self.key, &self.stamps[..STAMP], error)
    }
}

fn new_part_ids(taken: &[TakenEntry]) -> Vec<PartId> {
    taken.iter().flat_map(|taken| &taken.new_parts).filter_map(|part| part.id.clone()).collect()
}

/// Starts deliveries.
pub struct Deliveries {
    pub transactions: Arc<Transactions>,
    pub monitor: Arc<QueueMonitor>,
    pub names: Arc<Names>,
    pub schema: Arc<LiveSchema>,
    pub max_backlog: usize,
}

struct Delivery<'a> {
    source: &'a Deliveries,
    schema: &'a Schema,
    transaction: Transaction<'a>,
    taken: Vec<TakenEntry<'a>>,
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
    ) -> Result<Delivered, DeliveryError> {
        if keys.is_empty() {
            return Ok(Delivered::default());
        }
        let deadline = Instant::now() + self.transactions.database.timeout;
        let transaction = self.transactions.start(RowSet::new(schema), deadline).await;
        let transaction = transaction.map_err(DeliveryError::Table)?;
        let mut delivery =
            Delivery { source: self, schema, transaction, taken: Vec::new(), clock: 0, gone: 0 };
        let committed = delivery.commit(keys).await;
        delivery.conclude(committed, may_reject).await
    }
}

impl<'a> Delivery<'a> {
    async fn commit(&mut self, keys: &'a [Key]) -> Result<(), DeliveryError> {
        let indexes: Vec<_> =
            keys.iter().map(|key| self.transaction.row_set.register_key(key)).collect();
        // The intents are taken before the entries are read. Any write queued after that then keeps
        // this delivery from storing a copy, which would lack that write.
        self.lock().await?;
        self.take(keys, &indexes).await.map_err(DeliveryError::Redis)?;
        self.leave_out_landed_parts().await?;
        for step in self.steps()? {
            let indexes: Vec<_> = step.iter().map(|&nth| self.taken[nth].index).collect();
            self.transaction.make_known(&indexes).await.map_err(|error| self.classify(error))?;
            for nth in step {
                self.taken[nth].apply(&mut self.transaction.row_set)?;
            }
        }
        let (mut round_trip, ids) = (RoundTrip::default(), new_part_ids(&self.taken));
        if !ids.is_empty() {
            round_trip.push(landed::record(&ids, &self.source.names));
        }
        self.transaction.flush(round_trip).await.map_err(|error| self.classify(error))?;
        self.transaction.commit(|| {}).await.map_err(|error| match error {
            TransactionError::Redis(failure) => DeliveryError::Redis(failure),
            TransactionError::Postgres(error) => self.classify(error),
            TransactionError::InDoubt(error) => DeliveryError::Table(error),
        })
    }

    /// Divides the entries into steps that one statement can write. An increment must add to what
    /// the earlier steps have made of its row, through another key or through a trigger.
    fn steps(&self) -> Result<Vec<Vec<usize>>, DeliveryError> {
        let mut entries_of_row = vec![0; self.transaction.row_set.states.len()];
        let mut steps = IndexMap::<_, Vec<usize>>::new();
        for (nth, taken) in self.taken.iter().enumerate() {
            let RowWrite { deletes, cells } = taken.unsent()?;
            let fields: Vec<_> = cells.iter().flatten().map(|cell| cell.0).collect();
            let statement = (taken.key.map.lookup.id, taken.before.is_some(), fields);
            steps.entry((entries_of_row[taken.index], deletes, statement)).or_default().push(nth);
            entries_of_row[taken.index] += 1;
        }
        // A row's entries keep their order. Deletes make room for the rows that replace them.
        steps.sort_by_key(|&(turn, deletes, _), _| (turn, !deletes));
        Ok(steps.into_values().collect())
    }

    async fn lock(&mut self) -> Result<(), DeliveryError> {
        // Postgres must give up first: only its verdict lets a slow row be told from a dead server.
        let timeout = (self.source.transactions.database.timeout / 2).as_millis().max(1);
        let limits = format!("{LOCK_TIMEOUT}; SET LOCAL statement_timeout = {timeout}");
        let mut round_trip = self.transaction.begin(&limits);
        round_trip.push(Statement::new(
            format!("SELECT pg_try_advisory_xact_lock({LOCK_SPACE}, hashtext($1[1]))"),
            vec![Param::one(&self.source.names.channel)],
        ));
        let results = self.transaction.send(&round_trip).await.map_err(DeliveryError::Table)?;
        if !results[1].first().is_some_and(|record| record.is_true(0))
            && sabotage::holds("behind-lock")
        {
            return Err(DeliveryError::Busy);
        }
        let mut round_trip = RoundTrip::default();
        round_trip.read(
            &self.transaction.row_set,
            0..self.transaction.row_set.states.len(),
            Locking::Skip,
        );
        // A delivery that waits for its table holds no intents, which would block its keys meanwhile.
        self.transaction.send(&round_trip).await.map_err(DeliveryError::Table)?;
        // After a reload meanwhile, an intent could drop a key that is plain now.
        if !std::ptr::eq(&*self.source.schema.current(), self.schema) {
            return Err(DeliveryError::Busy);
        }
        let with_intents = self.transaction.send_with_intents(RoundTrip::default());
        with_intents.await.map_err(|error| match error {
            TransactionError::Redis(failure) => DeliveryError::Redis(failure),
            TransactionError::Postgres(error) | TransactionError::InDoubt(error) => {
                DeliveryError::Table(error)
            }
        })
    }

    /// Leaves out rows that another transaction has locked, and entries of a different map.
    async fn take(&mut self, keys: &'a [Key], indexes: &[usize]) -> Result<(), Failure> {
        let mut free: Vec<_> = keys.iter().zip(indexes.iter().copied()).collect();
        free.retain(|&(_, index)| {
            self.transaction.row_set.states[index].status != RowStatus::LockedByOther
        });
        if free.is_empty() {
            return Ok(());
        }
        let links = self.source.monitor.trust.links()?;
        let connection = self.source.monitor.connection.of(&links);
        let mut call = queue::call(&links.home().names, &TAKE);
        call.argument("seen_clock", connection.seen_clock()).argument("new_stamp", new_token());
        call.keys(free.iter().map(|(key, _)| &key.name));
        let reply = links.home().run(&call).await?;
        let [Frame::Integer(clock), entries] = reply.items() else { return Ok(()) };
        self.clock = *clock;
        connection.note_checked_clock(*clock);
        for ((key, index), entry) in free.into_iter().zip(entries.items()) {
            match entry.bytes() {
                None => self.gone += 1,
                Some(entry) => {
                    self.taken.extend(QueueEntry::decode(key, entry).map(|pending| TakenEntry {
                        key,
                        index,
                        stamps: entry.slice(..STAMPS),
                        before: self.transaction.row_set.states[index].row.clone(),
                        new_parts: pending.split_for_delivery().0.to_vec(),
                        pending,
                    }))
                }
            }
        }
        Ok(())
    }

    /// A part can still be queued after it has landed, if a drainer died after its commit or Redis
    /// lost recent writes.
    async fn leave_out_landed_parts(&mut self) -> Result<(), DeliveryError> {
        let landed = Landed::among(&new_part_ids(&self.taken), &mut self.transaction.session).await;
        let landed = landed.map_err(|error| match error.suggests_ddl() {
            true => DeliveryError::NoLandedTable,
            false => DeliveryError::Table(error),
        })?;
        for taken in self.taken.iter_mut().filter(|_| sabotage::holds("behind-landed")) {
            taken.new_parts.retain(|part| !part.id.as_ref().is_some_and(|id| landed.contains(id)));
        }
        Ok(())
    }

    /// Decides whether the entries or the table are at fault. A full disk or a missing privilege
    /// must not get a write rejected.
    fn classify(&self, error: DbError) -> DeliveryError {
        let has_policies = self.taken.iter().any(|t| t.key.map.lookup.relation.table.row_security);
        match error.kind {
            ErrorKind::Conflict => DeliveryError::Rows(error),
            ErrorKind::Rejected if error.is_about_the_row(has_policies) => {
                DeliveryError::Rows(error)
            }
            _ => DeliveryError::Table(error),
        }
    }

    async fn conclude(
        self,
        committed: Result<(), DeliveryError>,
        may_reject: bool,
    ) -> Result<Delivered, DeliveryError> {
        let Self { source, transaction, taken, clock, gone, .. } = self;
        let error = match &committed {
            Err(DeliveryError::Table(error) | DeliveryError::Rows(error)) => Some(error),
            _ => None,
        };
        let ended = transaction.end(error).await;
        let row_set = &ended.row_set;
        let rejection = match committed {
            Ok(()) => None,
            Err(DeliveryError::Rows(error))
                if may_reject && (error.kind == ErrorKind::Rejected || error.is_lost_insert()) =>
            {
                Some(error)
            }
            Err(error) => {
                ended.finish(&[]).await;
                return Err(error);
            }
        };
        let settled = settle(source, row_set, &taken, clock, rejection.as_ref()).await;
        let mut copies = if rejection.is_none() { row_set.copies() } else { Vec::new() };
        // The row says nothing of a key whose entry stayed in the queue.
        let delivered: foldhash::HashSet<_> = taken
            .iter()
            .filter(|taken| taken.left_at().is_none())
            .map(|taken| &taken.key.name)
            .collect();
        for (key, copy) in row_set.affected().zip(&mut copies) {
            copy.take_if(|_| key.map.queues_writes() && !delivered.contains(&key.name));
        }
        ended.finish(&copies).await;
        settled.map_err(DeliveryError::Redis)?;
        // So that Redis cannot bring the rejected parts back, to land over newer values.
        let ids = new_part_ids(if rejection.is_some() { &taken } else { &[] });
        if !ids.is_empty() {
            landed::record_alone(&source.transactions.database, &ids, &source.names)
                .await
                .map_err(DeliveryError::Table)?;
        }
        let unfinished = taken.iter().filter(|taken| taken.left_at().is_some());
        let unfinished = unfinished.map(|taken| taken.key.clone()).collect();
        Ok(Delivered { count: taken.len() + gone, unfinished })
    }
}

async fn settle(
    source: &Deliveries,
    row_set: &RowSet<'_>,
    taken: &[TakenEntry<'_>],
    clock: i64,
    rejection: Option<&DbError>,
) -> Result<(), Failure> {
    let Some(first) = taken.first() else { return Ok(()) };
    let links = source.monitor.trust.links()?;
    let record = rejection.map(|error| first.rejection_record(error));
    let mut call = queue::call(&links.home().names, &SETTLE);
    call.argument("taken_at", clock).argument("new_stamp", new_token());
    call.argument("rejection", record).argument("max_records", source.max_backlog);
    for taken @ TakenEntry { key, index, stamps, pending, before, .. } in taken {
        let row = if rejection.is_some() { before } else { &row_set.states[*index].row };
        let receipt = pending.receipt(&key.map, row.as_ref(), rejection.is_some());
        call.key(&key.name).argument("stamps", stamps).argument("receipt", receipt);
        call.argument("left_at", taken.left_at());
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
