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
use crate::cache::scripts::new_token;
use crate::cache::write::{Intents, Round};
use crate::cache::{Cache, Failure, unix_millis};
use crate::config::Source;
use crate::mapping::draft::Draft;
use crate::mapping::map::{Key, Row};
use crate::mapping::schema::Schema;
use crate::mapping::shape::RowChange;
use crate::mapping::slot::Knowledge;
use crate::postgres::sql::{self, Locking};
use crate::postgres::statement::{Param, Record, Statement};
use crate::postgres::{DbError, ErrorKind, Session};
use crate::resp::Frame;
use crate::sabotage;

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

pub struct Delivery<'a> {
    cache: &'a Cache,
    session: Session,
    draft: Draft<'a>,
    intents: Intents,
    taken: Vec<Taken<'a>>,
    /// The queue's clock when the entries were read.
    clock: i64,
    /// How many keys turned out to have no entry.
    gone: usize,
}

impl<'a> Delivery<'a> {
    /// With `may_reject` there is one key, and Postgres's refusal settles it too.
    pub async fn attempt(
        cache: &'a Arc<Cache>,
        schema: &'a Schema,
        keys: &'a [Key],
        may_reject: bool,
    ) -> Result<Delivered, Setback> {
        if keys.is_empty() {
            return Ok(Delivered::default());
        }
        let timeout = cache.database.timeout;
        let mut delivery = Self {
            cache,
            session: cache
                .database
                .session(Instant::now() + timeout)
                .await
                .map_err(Setback::Table)?,
            draft: Draft::new(schema),
            intents: Intents::new(cache.clone(), timeout),
            taken: Vec::new(),
            clock: 0,
            gone: 0,
        };
        let committed = delivery.commit(keys).await;
        match &committed {
            Ok(()) => {}
            Err(Setback::Table(error) | Setback::Rows(error)) if error.spoils_connection() => {
                delivery.session.discard();
            }
            Err(_) => _ = delivery.session.run(&[Statement::command("ROLLBACK")]).await,
        }
        delivery.conclude(committed, may_reject).await
    }

    async fn commit(&mut self, keys: &'a [Key]) -> Result<(), Setback> {
        let slots: Vec<_> = keys.iter().map(|key| self.draft.expect_change(key)).collect();
        self.lock().await?;
        // Before the entries are read, so that any later write takes away the right to store.
        self.begin().await?;
        self.take(keys, &slots).await.map_err(Setback::Redis)?;
        self.leave_out_landed_parts().await?;
        for taken in &self.taken {
            let Unsent { deletes, cells } =
                taken.unsent().map_err(|cause| Setback::Rows(DbError::rejected(cause)))?;
            let (slot, exists) = (taken.slot, taken.before.is_some());
            match cells {
                Some(cells) if cells.is_empty() && exists && !deletes => {}
                Some(cells) => self.draft.change(slot, RowChange::Assign(cells), exists && deletes),
                None if deletes && exists => self.draft.change(slot, RowChange::Delete, false),
                None => {}
            }
        }
        let (mut round, ids) = (Round::default(), new_part_ids(&self.taken));
        round.write(&self.draft);
        if !ids.is_empty() {
            round.push(landed::record(&ids, &self.cache.names));
        }
        self.send(&round).await.map_err(|error| self.blame(error))?;
        self.draft.flushed(true);
        self.begin().await?;
        let commit = self.session.run(&[Statement::command("COMMIT")]).await;
        commit.map(drop).map_err(|error| self.blame(error))
    }

    async fn lock(&mut self) -> Result<(), Setback> {
        let (cache, mut round) = (self.cache, Round::default());
        // Postgres must give up first: only its verdict lets a slow row be told from a dead server.
        let patience = (cache.database.timeout / 2).as_millis().max(1);
        let limits = format!("{LOCK_TIMEOUT}; SET LOCAL statement_timeout = {patience}");
        round.push(cache.database.begin("ISOLATION LEVEL READ COMMITTED", &limits));
        round.push(Statement::new(
            format!("SELECT pg_try_advisory_xact_lock({LOCK_SPACE}, hashtext($1[1]))"),
            vec![Param::one(&cache.names.channel)],
        ));
        let results = self.send(&round).await.map_err(Setback::Table)?;
        if !results[1].first().is_some_and(|record| record.is_true(0))
            && sabotage::holds("behind-lock")
        {
            return Err(Setback::Busy);
        }
        let mut round = Round::default();
        round.read(&self.draft, 0..self.draft.slots.len(), Locking::Skip);
        let followed = cache.config().changes.source == Source::Wal;
        round.push(sql::announce(followed.then_some(&self.intents.token)));
        let results = self.send(&round).await.map_err(Setback::Table)?;
        let now = results.last().and_then(|records| records.first()?.integer(0));
        self.draft.now_ms = now.unwrap_or_else(unix_millis);
        Ok(())
    }

    async fn begin(&mut self) -> Result<(), Setback> {
        self.intents.begin(self.draft.affected().cloned().collect()).await.map_err(Setback::Redis)
    }

    /// Leaves out rows that another transaction has locked, and entries of a different map.
    async fn take(&mut self, keys: &'a [Key], slots: &[usize]) -> Result<(), Failure> {
        let mut free: Vec<_> = keys.iter().zip(slots.iter().copied()).collect();
        free.retain(|&(_, slot)| self.draft.slots[slot].knowledge != Knowledge::Locked);
        if free.is_empty() {
            return Ok(());
        }
        let links = self.cache.trust.links()?;
        let connection = self.cache.behind.connection.of(&links);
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
                        before: self.draft.slots[slot].row.clone(),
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
        let landed = Landed::among(&new_part_ids(&self.taken), &mut self.session).await;
        let landed = landed.map_err(|error| match error.suggests_ddl() {
            true => Setback::NoLandedTable,
            false => Setback::Table(error),
        })?;
        for taken in self.taken.iter_mut().filter(|_| sabotage::holds("behind-landed")) {
            taken.new_parts.retain(|part| !part.id.as_ref().is_some_and(|id| landed.contains(id)));
        }
        Ok(())
    }

    async fn send(&mut self, round: &Round) -> Result<Vec<Vec<Record>>, DbError> {
        let results = self.session.run(&round.statements).await?;
        round.absorb(&mut self.draft, &results).map(|()| results)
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
        let Self { cache, session, draft, intents, taken, clock, gone } = self;
        drop(session);
        let rejection = match committed {
            Ok(()) => None,
            Err(Setback::Rows(error))
                if may_reject && (error.kind == ErrorKind::Rejected || error.is_lost_insert()) =>
            {
                Some(error)
            }
            // A COMMIT may be in doubt. Only the intents keep other maps' old values out.
            Err(Setback::Table(error))
                if error.kind == ErrorKind::Unavailable && !taken.is_empty() =>
            {
                return Err(Setback::Table(error));
            }
            Err(setback) => {
                intents.finish(&[]).await;
                return Err(setback);
            }
        };
        let settled = settle(cache, &draft, &taken, clock, rejection.as_ref()).await;
        let mut copies = if rejection.is_none() { draft.copies() } else { Vec::new() };
        // The row says nothing of a key whose entry stayed in the queue.
        let delivered: foldhash::HashSet<_> = taken
            .iter()
            .filter(|taken| taken.left_at().is_none())
            .map(|taken| &taken.key.name)
            .collect();
        for (key, copy) in draft.affected().zip(&mut copies) {
            copy.take_if(|_| key.map.writes_behind() && !delivered.contains(&key.name));
        }
        intents.finish(&copies).await;
        settled.map_err(Setback::Redis)?;
        // So that Redis cannot bring the rejected parts back, to land over newer values.
        let ids = new_part_ids(if rejection.is_some() { &taken } else { &[] });
        if !ids.is_empty() {
            landed::record_alone(&cache.database, &ids, &cache.names)
                .await
                .map_err(Setback::Table)?;
        }
        let unfinished = taken.iter().filter(|taken| taken.left_at().is_some());
        let unfinished = unfinished.map(|taken| taken.key.clone()).collect();
        Ok(Delivered { count: taken.len() + gone, unfinished })
    }
}

async fn settle(
    cache: &Cache,
    draft: &Draft<'_>,
    taken: &[Taken<'_>],
    clock: i64,
    rejection: Option<&DbError>,
) -> Result<(), Failure> {
    let Some(first) = taken.first() else { return Ok(()) };
    let links = cache.trust.links()?;
    let record = rejection.map(|error| first.rejection_record(error)).unwrap_or_default();
    let mut call = queue::call(&links.home().names, &SETTLE);
    call.number(clock).arg(new_token()).arg(record).number(cache.config().limits.max_backlog);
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
        let [.., kept_in] = queue::keys(&links.home().names);
        tracing::error!(
            map = first.key.map.config.key,
            kept_in,
            dropped_record,
            "Postgres rejected a write: {error}"
        );
    }
    Ok(())
}
