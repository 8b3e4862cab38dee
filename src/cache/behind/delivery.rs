//! One transaction that takes entries to Postgres.
//!
//! Entries are read only once the transaction holds the drainers' lock, so commits carry ever newer
//! entries, however long a drainer is frozen. They leave the queue only after the commit.

use std::sync::Arc;

use bytes::Bytes;
use metrics::counter;
use tokio::time::Instant;

use super::pending::{Pending, STAMPS};
use super::queue::{self, SETTLE, TAKE};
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

/// The first key of the drainers' advisory lock.
const LOCK_SPACE: i32 = 0x544c_7762;
/// Locked rows are skipped, but a lock in an index or a foreign key can only be waited for.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = 20";

pub enum Setback {
    /// Another proxy is draining.
    Busy,
    Redis(Failure),
    /// Postgres, or a whole table, takes no writes now.
    Table(DbError),
    /// One of the entries is the cause.
    Rows(DbError),
}

struct Taken<'a> {
    key: &'a Key,
    slot: usize,
    stamps: Bytes,
    pending: Pending,
    /// The row as it was locked.
    before: Option<Row>,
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
    /// Returns how many keys were settled. With `may_reject` there is one key, and Postgres's
    /// refusal settles it too.
    pub async fn attempt(
        cache: &'a Arc<Cache>,
        schema: &'a Schema,
        keys: &'a [Key],
        may_reject: bool,
    ) -> Result<usize, Setback> {
        if keys.is_empty() {
            return Ok(0);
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
        for Taken { slot, pending, .. } in &self.taken {
            let exists = self.draft.slots[*slot].row.is_some();
            match pending.assignments() {
                Some(cells) if cells.is_empty() && exists && !pending.deletes() => {}
                Some(cells) => {
                    self.draft.change(*slot, RowChange::Assign(cells), exists && pending.deletes());
                }
                None if pending.deletes() && exists => {
                    self.draft.change(*slot, RowChange::Delete, false);
                }
                None => {}
            }
        }
        let mut round = Round::default();
        round.write(&self.draft);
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
        if !results[1].first().is_some_and(|record| record.is_true(0)) {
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
        let links = self.cache.trust.links()?;
        let mut call = queue::call(&links.home().names, &TAKE);
        keys.iter().fold(&mut call, |call, key| call.key(&key.name));
        let reply = links.home().run(&call).await?;
        let [Frame::Integer(clock), entries] = reply.items() else { return Ok(()) };
        self.clock = *clock;
        for ((key, &slot), entry) in keys.iter().zip(slots).zip(entries.items()) {
            let known = &self.draft.slots[slot];
            match entry.bytes() {
                None => self.gone += 1,
                Some(_) if known.knowledge == Knowledge::Locked => {}
                Some(entry) => self.taken.extend(Pending::decode(&key.map, entry).map(|pending| {
                    let (stamps, before) = (entry.slice(..STAMPS), known.row.clone());
                    Taken { key, slot, stamps, pending, before }
                })),
            }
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
    ) -> Result<usize, Setback> {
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
        let delivered: foldhash::HashSet<_> = taken.iter().map(|taken| &taken.key.name).collect();
        for (key, copy) in draft.affected().zip(&mut copies) {
            copy.take_if(|_| key.map.writes_behind() && !delivered.contains(&key.name));
        }
        intents.finish(&copies).await;
        settled.map(|()| taken.len() + gone).map_err(Setback::Redis)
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
    let (field, record) = rejection.map(|error| describe(first, error)).unwrap_or_default();
    let mut call = queue::call(&links.home().names, &SETTLE);
    call.number(clock).arg(new_token()).arg(field).arg(record);
    for Taken { key, slot, stamps, pending, before } in taken {
        let row = if rejection.is_some() { before } else { &draft.slots[*slot].row };
        call.key(&key.name).arg(stamps).arg(pending.receipt(&key.map, row.clone()));
    }
    links.home().run(&call).await?;
    if let Some(error) = rejection {
        counter!("throughline_write_behind_rejections_total").increment(1);
        let [.., kept_in] = queue::keys(&links.home().names);
        tracing::error!(
            map = first.key.map.config.key,
            kept_in,
            "Postgres rejected a write: {error}"
        );
    }
    Ok(())
}

/// A field and a value for the hash of rejected writes. The stamp keeps apart the rejections of a
/// key, and is the same if this one is settled twice.
fn describe(Taken { key, pending, stamps, .. }: &Taken, error: &DbError) -> (String, String) {
    let relation = &key.map.lookup.relation;
    let cell = |(field, cell): (usize, Option<Bytes>)| {
        let column = relation.column_of(field);
        let text = cell.map(|cell| match column.is_bytea() {
            true => {
                cell.iter().fold(r"\x".into(), |hex: String, byte| hex + &format!("{byte:02x}"))
            }
            false => String::from_utf8_lossy(&cell).into_owned(),
        });
        (column.name.clone(), serde_json::Value::from(text))
    };
    let mut set: serde_json::Map<_, _> =
        pending.assignments().into_iter().flatten().map(cell).collect();
    set.sort_keys();
    let name = String::from_utf8_lossy(&key.name);
    let field = format!("{name} {}", stamps[..STAMPS / 2].escape_ascii());
    let record = serde_json::json!({
        "key": name,
        "table": relation.table.sql_name,
        "delete": pending.deletes(),
        "set": set,
        "error": error.to_string(),
        "at": humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
    });
    (field, record.to_string())
}
