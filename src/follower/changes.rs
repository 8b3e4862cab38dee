//! Turns the WAL stream into keys to drop. No I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use pgwire_replication::{Lsn, ReplicationEvent};

use super::pgoutput::{self, Cell, Message};
use crate::mapping::schema::{Dependent, Schema};
use crate::mapping::table::Leaf;
use crate::postgres::sql::{TOKEN_MESSAGE, UNKNOWN_PARTITION_MESSAGE};
use crate::resp::parse_integer;
use crate::store::MAX_KEYS;
use crate::trust::heartbeat::HEARTBEAT_MESSAGE;

const MAX_KEY_BYTES: usize = 4 << 20;

/// What has come out of the stream and has yet to be applied.
#[derive(Default)]
pub struct Changes {
    /// Each key, with the token of the last transaction to change it; empty for an SQL write.
    pub keys: foldhash::HashMap<Bytes, Bytes>,
    /// The length of those keys, counting each as often as it was changed.
    key_bytes: usize,
    /// The fingerprints of maps that have changed in ways that no list of keys describes.
    pub maps_to_purge: HashSet<u64>,
    /// The transactions that made these changes.
    pub xids: Vec<u32>,
    /// The time in the latest heartbeat among these changes, and its place in the WAL.
    pub heartbeat: Option<(i64, Lsn)>,
}

impl Changes {
    /// One row may add several keys, so this stops well short of what a script can take.
    pub fn is_full(&self) -> bool {
        self.keys.len() >= MAX_KEYS / 2
            || self.xids.len() >= MAX_KEYS
            || self.key_bytes >= MAX_KEY_BYTES
    }
}

/// How a table's rows lead to the keys of one map.
struct Source {
    /// A position in the schema's `dependents`.
    dependent: usize,
    /// Where the key columns are in a row. `None` if the stream lacks one of them.
    positions: Option<Vec<usize>>,
    /// Where the columns are whose change matters. `None` if every update counts.
    heeded: Option<Vec<usize>>,
}

/// A table as the stream last described it. Only the columns of its replica identity have names.
type Columns = Vec<Option<Vec<u8>>>;

#[derive(Default)]
pub struct Decoder {
    /// The heartbeats to heed start with this.
    pub scope: String,
    schema: Arc<Schema>,
    columns: HashMap<u32, Columns>,
    sources: foldhash::HashMap<u32, Vec<Source>>,
    xid: u32,
    token: Bytes,
    heartbeat_us: Option<i64>,
}

impl Decoder {
    pub fn use_schema(&mut self, schema: &Arc<Schema>) {
        if !Arc::ptr_eq(&self.schema, schema) {
            self.schema = schema.clone();
            self.sources.clear();
        }
    }

    /// For a new stream, which starts between transactions and describes each table again.
    pub fn start_over(&mut self) {
        self.columns.clear();
        self.sources.clear();
        self.heartbeat_us = None;
    }

    pub fn decode(&mut self, event: ReplicationEvent, changes: &mut Changes) -> anyhow::Result<()> {
        match event {
            ReplicationEvent::Begin { xid, .. } => {
                self.xid = xid;
                self.token = Bytes::new();
            }
            ReplicationEvent::Message { transactional: true, prefix, content, .. } => {
                match prefix.as_str() {
                    TOKEN_MESSAGE => {
                        self.token = Bytes::copy_from_slice(&content[..content.len().min(64)])
                    }
                    HEARTBEAT_MESSAGE => {
                        self.heartbeat_us =
                            content.strip_prefix(self.scope.as_bytes()).and_then(parse_integer);
                    }
                    UNKNOWN_PARTITION_MESSAGE => self.decode_unknown_partition(&content, changes),
                    _ => {}
                }
            }
            ReplicationEvent::Commit { end_lsn, .. } => {
                let heartbeat = self.heartbeat_us.take().map(|at_us| (at_us, end_lsn));
                changes.heartbeat = changes.heartbeat.max(heartbeat);
            }
            ReplicationEvent::XLogData { data, .. } => {
                let message =
                    pgoutput::parse(&data).context("a malformed message in the WAL stream")?;
                self.decode_rows(message, changes);
            }
            _ => {}
        }
        Ok(())
    }

    /// Some proxy may have cached a row of this partition. If the schema has the partition, the
    /// catalog will show its end. If not, it may be gone already.
    fn decode_unknown_partition(&self, content: &[u8], changes: &mut Changes) {
        let mut oids = content.split(|&byte| byte == b' ').map(parse_integer);
        let (Some(Some(root)), Some(Some(partition))) = (oids.next(), oids.next()) else { return };
        for Dependent { map, relation, .. } in &self.schema.dependents {
            let is_known = |leaf: &Leaf| i64::from(leaf.oid) == partition;
            if i64::from(relation.table.oid) == root && !relation.table.leaves.iter().any(is_known)
            {
                changes.maps_to_purge.insert(map.fingerprint);
            }
        }
    }

    fn decode_rows(&mut self, message: Message, changes: &mut Changes) {
        let (oids, rows) = match message {
            Message::Relation { oid, columns } => {
                self.columns.insert(oid, columns.iter().map(|name| name.map(Vec::from)).collect());
                self.sources.remove(&oid);
                return;
            }
            Message::Change { oid, old, new } => (vec![oid], Some((old, new))),
            Message::Truncate(oids) => (oids, None),
            Message::Other => return,
        };
        if changes.xids.last() != Some(&self.xid) {
            changes.xids.push(self.xid);
        }
        let schema = &self.schema;
        for oid in oids {
            let sources = self
                .sources
                .entry(oid)
                .or_insert_with(|| sources(schema, oid, self.columns.get(&oid)));
            for Source { dependent, positions, heeded } in sources {
                if let (Some((Some(old), Some(new))), Some(heeded)) = (&rows, heeded)
                    && heeded.iter().all(|&at| {
                        new.get(at).is_some_and(|c| *c == Cell::Unchanged || old.get(at) == Some(c))
                    })
                {
                    continue;
                }
                let map = &schema.dependents[*dependent].map;
                let keys = rows.as_ref().zip(positions.as_ref());
                let keys = keys.and_then(|((old, new), positions)| {
                    key_values(old.as_deref(), new.as_deref(), positions)
                });
                let Some(keys) = keys else {
                    changes.maps_to_purge.insert(map.fingerprint);
                    continue;
                };
                for key in keys.iter().filter_map(|values| schema.render(map, values)) {
                    changes.key_bytes += key.name.len();
                    changes.keys.insert(key.name, self.token.clone());
                }
            }
        }
    }
}

fn sources(schema: &Schema, oid: u32, columns: Option<&Columns>) -> Vec<Source> {
    let is_fed =
        |dependent: &Dependent| dependent.relation.table.leaves.iter().any(|leaf| leaf.oid == oid);
    let positions = |dependent: &Dependent| {
        let position = |&field: &usize| {
            let name = dependent.relation.column_of(field).name.as_bytes();
            columns?.iter().position(|column| column.as_deref() == Some(name))
        };
        dependent.fields.iter().map(position).collect()
    };
    let heeded = |dependent: &Dependent| {
        let columns = columns.filter(|_| dependent.ignores_columns())?;
        let names = columns.iter().map(Option::as_deref).collect::<Option<Vec<_>>>()?;
        Some((0..names.len()).filter(|&at| !dependent.ignores(names[at])).collect())
    };
    let fed = schema.dependents.iter().enumerate().filter(|(_, dependent)| is_fed(dependent));
    fed.map(|(nth, dependent)| Source {
        dependent: nth,
        positions: positions(dependent),
        heeded: heeded(dependent),
    })
    .collect()
}

/// The key columns' values in the old row and in the new. A row with a NULL there has no key.
/// `None` if the stream does not say.
fn key_values<'a>(
    old: Option<&[Cell<'a>]>,
    new: Option<&[Cell<'a>]>,
    positions: &[usize],
) -> Option<Vec<Vec<&'a [u8]>>> {
    let mut keys = Vec::with_capacity(2);
    for row in old.into_iter().chain(new) {
        let mut values = Vec::with_capacity(positions.len());
        for &position in positions {
            let cell = match row.get(position)? {
                Cell::Unchanged => old?.get(position)?,
                cell => cell,
            };
            match cell {
                Cell::Text(value) => values.push(*value),
                Cell::Null => {}
                Cell::Unchanged => return None,
            }
        }
        if values.len() == positions.len() {
            keys.push(values);
        }
    }
    Some(keys)
}
