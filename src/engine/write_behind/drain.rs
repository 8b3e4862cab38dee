//! Decides what leaves the queue when. One bad write, or one locked row, must not hold up the rest.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use metrics::{counter, gauge};

use super::delivery::{Delivered, Deliveries, DeliveryError};
use super::landed;
use super::monitor::QueueMonitor;
use super::queue::{self, Backlog, PAGE, PROXY_NAME};
use crate::backends::Backends;
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::mapping::schema::Schema;
use crate::postgres::ErrorKind;
use crate::resp::Frame;
use crate::rows::transaction::Transactions;

/// How long a write waits for others to coalesce with.
const LINGER: Duration = Duration::from_millis(100);
const SURVEY_INTERVAL: Duration = Duration::from_millis(50);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);
const MAX_PAGE: usize = 1000;
/// Each conflict costs a lock timeout. After this many, a page is no longer halved to find the
/// blocked rows.
const MAX_CONFLICTS: usize = 32;

pub struct Drainer {
    deliveries: Deliveries,
    backends: Backends,
    /// It shrinks after a failure, in case the values are too large to send in time.
    page_size: usize,
    /// What was last logged, so that an outage is not logged at each attempt.
    last_warning: Option<String>,
}

/// Keys to deliver in one transaction.
struct Chunk {
    keys: Vec<Key>,
    /// A write that Postgres refuses is tried once more after the rest of its page, since it may
    /// depend on one of those. Only then is it rejected.
    last_try: bool,
    /// Whether a write that is held up could yet make this one valid.
    depends_on_others: bool,
}

impl Chunk {
    fn new(keys: Vec<Key>) -> Self {
        Self { keys, last_try: false, depends_on_others: false }
    }
}

impl Drainer {
    pub fn new(
        backends: &Backends,
        transactions: &Arc<Transactions>,
        monitor: &Arc<QueueMonitor>,
    ) -> Self {
        let deliveries = Deliveries {
            transactions: transactions.clone(),
            monitor: monitor.clone(),
            names: backends.names.clone(),
            schema: backends.schema.clone(),
            max_backlog: backends.config.get().limits.max_backlog,
        };
        Self { deliveries, backends: backends.clone(), page_size: MAX_PAGE, last_warning: None }
    }

    pub async fn run(mut self) {
        report(&Backlog::default());
        loop {
            let asked = tokio::time::timeout(
                SURVEY_INTERVAL,
                self.deliveries.monitor.drain_wanted.notified(),
            );
            let hurry = asked.await.is_ok();
            if self.backends.config.get().queues_writes()
                && self.backends.trust.links().is_ok()
                && let Err(failure) = self.drain_if_due(hurry).await
            {
                self.warn_once(&failure.to_string());
                self.page_size = self.page_size.div_ceil(2);
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }

    async fn drain_if_due(&mut self, hurry: bool) -> Result<(), Failure> {
        let backlog = self.deliveries.monitor.refresh().await?;
        report(&backlog);
        if backlog.oldest.is_none() {
            self.last_warning = None;
        } else if hurry || backlog.age >= LINGER {
            let drained = self.drain_up_to(backlog.clock + 1).await;
            if drained.is_err() {
                self.page(0, 0, 0).await?;
            }
            return drained;
        }
        Ok(())
    }

    /// Goes once through the writes up to this place in the queue.
    async fn drain_up_to(&mut self, last: i64) -> Result<(), Failure> {
        let mut left_behind = 0;
        loop {
            let names = self.page(last, left_behind, self.page_size).await?;
            if names.is_empty() {
                return Ok(());
            }
            let schema = self.backends.schema.current();
            let keys: Vec<_> = names.iter().filter_map(|name| schema.queued_key(name)).collect();
            if keys.len() < names.len() {
                self.warn_once("this proxy has no usable write-behind map for some pending keys");
            }
            left_behind += names.len() - self.deliver(&schema, keys, left_behind > 0).await?;
            self.page_size = MAX_PAGE.min(self.page_size * 2);
        }
    }

    async fn page(&self, last: i64, skip: usize, count: usize) -> Result<Vec<Bytes>, Failure> {
        let links = self.backends.trust.links()?;
        let mut call = queue::call(&links.home().names, &PAGE);
        call.argument("proxy", &*PROXY_NAME).argument("last_place", last);
        call.argument("skip", skip).argument("count", count);
        let names = links.home().run(&call).await?;
        Ok(names.items().iter().filter_map(Frame::bytes).cloned().collect())
    }

    /// Returns how many of the keys were settled. `held_up` says that earlier ones were not.
    async fn deliver(
        &mut self,
        schema: &Schema,
        keys: Vec<Key>,
        mut held_up: bool,
    ) -> Result<usize, Failure> {
        let (mut settled, mut conflicts) = (0, 0);
        // The next one is last.
        let mut chunks = vec![Chunk::new(keys)];
        while let Some(Chunk { mut keys, last_try, depends_on_others }) = chunks.pop() {
            let may_reject = last_try && !(held_up && depends_on_others);
            let (error, in_rows) = match self.deliveries.attempt(schema, &keys, may_reject).await {
                Ok(Delivered { count, unfinished }) => {
                    settled += count;
                    held_up |= count < keys.len();
                    // These go before any last try, since that write may need one of them.
                    if !last_try && !unfinished.is_empty() {
                        settled -= unfinished.len();
                        chunks.push(Chunk::new(unfinished));
                    }
                    continue;
                }
                Err(DeliveryError::Busy) => break,
                Err(DeliveryError::NoLandedTable) => {
                    let publication = self.backends.config.get().postgres.publication.clone();
                    let fault =
                        landed::prepare(&self.backends.databases.control, &publication).await?;
                    let fault = fault.unwrap_or_else(|| format!("{} was missing", landed::TABLE));
                    return Err(Failure::new(fault));
                }
                Err(DeliveryError::Redis(failure)) => return Err(failure),
                Err(DeliveryError::Table(error) | DeliveryError::Rows(error))
                    if error.spoils_connection() =>
                {
                    counter!("throughline_errors_total", "backend" => "postgres").increment(1);
                    return Err(error.into());
                }
                Err(DeliveryError::Table(error)) => (error, false),
                Err(DeliveryError::Rows(error)) => (error, true),
            };
            let conflict = error.kind == ErrorKind::Conflict;
            conflicts += usize::from(conflict);
            let table_of = |key: &Key| key.map.lookup.relation.table.oid;
            let first_table = keys.first().map(table_of);
            let later = match in_rows && !(conflict && conflicts > MAX_CONFLICTS) {
                true => keys.split_off(keys.len().div_ceil(2)),
                false => keys.extract_if(.., |key| Some(table_of(key)) != first_table).collect(),
            };
            if !later.is_empty() {
                chunks.extend([later, keys].map(Chunk::new));
            } else if in_rows
                && (!conflict || error.is_lost_insert() && keys.len() == 1)
                && !last_try
            {
                let depends_on_others = error.depends_on_other_rows();
                chunks.insert(0, Chunk { keys, last_try: true, depends_on_others });
            } else {
                held_up = true;
                self.warn_once(&self.backends.schema.note_failure(error).to_string());
            }
        }
        Ok(settled)
    }

    fn warn_once(&mut self, cause: &str) {
        if self.last_warning.as_deref() != Some(cause) {
            tracing::warn!("write-behind is held up: {cause}");
            self.last_warning = Some(cause.to_owned());
        }
    }
}

fn report(backlog: &Backlog) {
    gauge!("throughline_write_behind_backlog").set(backlog.pending as f64);
    gauge!("throughline_write_behind_backlog_age_seconds").set(backlog.age);
    gauge!("throughline_write_behind_rejected").set(backlog.rejected as f64);
    counter!("throughline_write_behind_rejections_total").increment(0);
    counter!("throughline_write_behind_dropped_rejections_total").increment(0);
}
