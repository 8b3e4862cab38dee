//! Runs commands on mapped keys. Each mode has a folder, and this file sends each key to its own.

pub mod aside;
mod explain;
pub mod flushes;
mod on_copies;
mod outcome;
mod read_through;
mod watches;
pub mod write_behind;
mod write_through;

use std::ops::Range;
use std::sync::Arc;

use self::aside::{Aside, ChangeLog, History, OpenMisses};
pub use self::outcome::{Outcome, Replies, Reply};
use self::read_through::{ReadThrough, Sources};
use self::write_behind::{Overlay, WriteBehind};
use self::write_through::WriteThrough;
use crate::backends::Backends;
use crate::config::Mode;
use crate::copies::evictor::Evictor;
use crate::copies::local_reads::{self, Fetch, KeyRef, Lease, Read};
use crate::copies::marks::Marks;
use crate::failure::Failure;
use crate::mapping::group::AtomicGroup;
use crate::mapping::map::{Key, Map};
use crate::mapping::schema::Schema;
use crate::mapping::watch::Watch;
use crate::resp::Protocol;
use crate::rows::transaction::Transactions;
use crate::store::MAX_KEYS;
use crate::trust::heartbeat::Heartbeats;
use crate::trust::ownership::end_abandoned_claims;
use crate::trust::tracking::Tracking;
use crate::trust::watcher::Watcher;

pub struct Engine {
    pub backends: Backends,
    pub heartbeats: Arc<Heartbeats>,
    pub tracking: Arc<Tracking>,
    pub evictor: Arc<Evictor>,
    transactions: Arc<Transactions>,
    overlay: Arc<Overlay>,
    read_through: Arc<ReadThrough>,
    write_through: WriteThrough,
    pub write_behind: WriteBehind,
    pub aside: Aside,
}

/// Who reads and writes a map's keys.
#[derive(PartialEq)]
enum Handler {
    /// `read_through`, and `write_through` if the map allows writes.
    Rows,
    /// `read_through` and `write_behind`.
    Queue,
    Aside,
}

fn handler(map: &Map) -> Handler {
    match map.config.mode {
        Mode::ReadThrough | Mode::WriteThrough => Handler::Rows,
        Mode::WriteBehind => Handler::Queue,
        Mode::Aside => Handler::Aside,
    }
}

impl Engine {
    pub fn new(backends: Backends) -> Self {
        let Backends { endpoint, names, databases, schema, trust, .. } = &backends;
        let (config, timeout) = (backends.config.get(), databases.primary.timeout);
        let is_followed = config.changes.follows_wal();

        let heartbeats =
            Arc::new(Heartbeats::new(trust, &databases.control, names, &config.changes));
        let tracking = Arc::new(Tracking::new(trust));
        let history = Arc::<History>::default();
        let change_log = Arc::new(ChangeLog(history.clone()));
        let evictor = Arc::new(Evictor::new(trust, endpoint, names, change_log));
        let transactions = Arc::new(Transactions {
            database: databases.primary.clone(),
            evictor: evictor.clone(),
            marks: Arc::new(Marks::new(trust, is_followed.then(|| heartbeats.clone()))),
            is_followed,
        });
        let overlay = Arc::new(Overlay::new(trust, schema, timeout));
        let sources = Sources::new(databases, schema, overlay.clone());
        let read_through = Arc::new(ReadThrough::new(sources, trust, &tracking, timeout));
        Self {
            write_through: WriteThrough::new(&transactions, schema),
            write_behind: WriteBehind::new(&backends, &read_through, &transactions),
            aside: Aside::new(&backends, &evictor, history),
            read_through,
            overlay,
            transactions,
            evictor,
            tracking,
            heartbeats,
            backends,
        }
    }

    /// Starts the tasks that keep the cache usable. They last as long as the runtime.
    pub fn start(&self) {
        let Backends { config, schema, trust, ownership, .. } = &self.backends;
        tokio::spawn(Watcher::new(config, trust, ownership, &self.tracking).run());
        tokio::spawn(schema.clone().keep_bound());
        tokio::spawn(end_abandoned_claims(ownership.clone()));
        tokio::spawn(self.tracking.clone().run());
        self.write_through.start(config.get().postgres.pool_size);
        self.write_behind.start(&self.backends, &self.transactions);
        self.aside.start();
    }

    /// Reads the keys. Those within each of `groups` come from one instant.
    pub async fn read(
        &self,
        keys: &[KeyRef<'_>],
        groups: &[Range<usize>],
        lease: Lease,
        misses: &OpenMisses,
    ) -> Vec<Read> {
        let source = ByMode { rows: &self.read_through, aside: self.aside.reader(misses) };
        local_reads::read(&self.backends.trust, &source, keys, groups, lease).await
    }

    /// Runs any group whose keys stand for rows.
    pub async fn execute(
        &self,
        schema: Arc<Schema>,
        group: AtomicGroup,
        protocol: Protocol,
    ) -> Outcome {
        if group.needs_transaction() {
            let mut outcomes = self.write(schema, vec![group], protocol).await;
            return outcomes.pop().unwrap_or_else(|| {
                Outcome::Failed(Failure::outcome_unknown("the write got no answer"))
            });
        }
        match on_copies::run_on_copies(&self.read_through, &self.evictor, &group, protocol).await {
            Ok(replies) => Outcome::Ran(replies),
            Err(failure) => Outcome::Failed(failure),
        }
    }

    /// Commits or queues the groups in order, as their maps say, and returns an outcome for each.
    pub async fn write(
        &self,
        schema: Arc<Schema>,
        groups: Vec<AtomicGroup>,
        protocol: Protocol,
    ) -> Vec<Outcome> {
        let is_queued =
            |group: &AtomicGroup| group.keys().any(|key| handler(&key.map) == Handler::Queue);
        if !groups.iter().any(is_queued) {
            return self.write_through.write(schema, groups, protocol).await;
        }
        let mut outcomes = Vec::with_capacity(groups.len());
        let mut groups = groups.into_iter().peekable();
        while let Some(first) = groups.next() {
            if !is_queued(&first) {
                let mut run = vec![first];
                run.extend(std::iter::from_fn(|| groups.next_if(|group| !is_queued(group))));
                outcomes.extend(self.write_through.write(schema.clone(), run, protocol).await);
            } else if let Some(refusal) = write_behind::refusal(&first) {
                outcomes.push(Outcome::Failed(refusal));
            } else {
                let mut keys = first.keys().count();
                let mut fits = |group: &AtomicGroup| {
                    keys += group.keys().count();
                    is_queued(group) && keys <= MAX_KEYS && write_behind::refusal(group).is_none()
                };
                let mut run = vec![first];
                run.extend(std::iter::from_fn(|| groups.next_if(&mut fits)));
                outcomes.extend(self.write_behind.write(run, protocol).await);
            }
        }
        outcomes
    }

    /// Returns what EXEC must find for each key of a row.
    pub async fn watch(&self, keys: &[Key]) -> Result<Vec<Watch>, Failure> {
        watches::start(&self.read_through, &self.transactions.marks, keys).await
    }

    pub async fn explain(&self, key: &Key) -> String {
        explain::explain(&self.backends.trust, &self.overlay, key).await
    }
}

/// Fetches what the local cache lacks, each key by its map's mode.
struct ByMode<'a> {
    rows: &'a ReadThrough,
    aside: aside::Reader<'a>,
}

impl Fetch for ByMode<'_> {
    async fn fetch_missed(&self, wanted: Vec<&KeyRef<'_>>, atomic: bool) -> Vec<Read> {
        let is_aside = |key: &&KeyRef| handler(key.map) == Handler::Aside;
        if !wanted.iter().any(is_aside) {
            return self.rows.fetch_missed(wanted, atomic).await;
        }
        let (aside, rows) = wanted.iter().copied().partition(is_aside);
        let mut rows = Box::pin(self.rows.fetch_missed(rows, atomic)).await.into_iter();
        let mut aside = self.aside.fetch_missed(aside, atomic).await.into_iter();
        wanted
            .iter()
            .filter_map(|key| if is_aside(key) { aside.next() } else { rows.next() })
            .collect()
    }
}
