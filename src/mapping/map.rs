//! A map bound to its table.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::pattern::Pattern;
use super::stats::Stats;
use super::table::{Column, Table};
use crate::config::{MapConfig, OnDel};
use crate::sabotage;

/// A table, and everything that any of its maps needs from a row.
#[derive(Debug)]
pub struct Relation {
    pub table: Table,
    pub fields: Vec<Field>,
    /// Whether a map writes it, so that its rows can be locked.
    pub written: bool,
}

/// A column in one of the forms that a map reads it in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub column: usize,
    pub form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Postgres's text form, or raw bytes for `bytea`.
    Text,
    Json,
    /// A timestamp as milliseconds since 1970.
    UnixMillis,
}

/// One cell for each of a relation's fields. NULL, and a field not asked for, are `None`.
pub type Row = Vec<Option<Bytes>>;

/// A way to find one row. Maps with the same table, key columns and filter share one.
#[derive(Debug)]
pub struct Lookup {
    pub id: usize,
    pub relation: Arc<Relation>,
    /// In the table's order.
    pub key_columns: Vec<usize>,
    pub filter: Option<String>,
}

/// Where a value comes from, as indexes into the relation's fields.
#[derive(Debug)]
pub enum BoundShape {
    String(usize),
    Hash(Vec<(Bytes, usize)>),
    Json(Vec<(String, usize)>),
    Opaque,
}

#[derive(Debug)]
pub struct Map {
    pub config: MapConfig,
    pub pattern: Pattern,
    pub lookup: Arc<Lookup>,
    /// For each of the lookup's key columns, which placeholder holds it.
    pub placeholder_of: Vec<usize>,
    pub layout: BoundShape,
    pub expires_at: Option<usize>,
    /// Equal on two proxies exactly when they would cache the same bytes under the same rules.
    pub fingerprint: u64,
    pub stats: Arc<Stats>,
}

/// A mapped key, under the name that its copy has in Redis.
#[derive(Clone, Debug)]
pub struct Key {
    pub map: Arc<Map>,
    pub name: Bytes,
}

/// Keys are the same only under the same definition of their map.
impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.map.fingerprint == other.map.fingerprint
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.name.hash(hasher);
    }
}

impl Relation {
    pub fn column_of(&self, field: usize) -> &Column {
        &self.table.columns[self.fields[field].column]
    }
}

impl Map {
    pub fn is_hash(&self) -> bool {
        matches!(self.layout, BoundShape::Hash(_))
    }

    pub fn writes_rows(&self) -> bool {
        self.config.mode.writes_rows()
    }

    pub fn queues_writes(&self) -> bool {
        self.config.mode.queues_writes()
    }

    pub fn deletes_rows(&self) -> bool {
        let mistaken = self.writes_rows() && !sabotage::holds("evict-only");
        self.config.on_del == OnDel::DeleteRow || mistaken
    }

    pub fn loads_rows(&self) -> bool {
        self.config.mode.loads_rows()
    }

    /// The fields that hold its value.
    pub fn value_fields(&self) -> Vec<usize> {
        match &self.layout {
            BoundShape::String(field) => vec![*field],
            BoundShape::Hash(members) => members.iter().map(|member| member.1).collect(),
            BoundShape::Json(members) => members.iter().map(|member| member.1).collect(),
            BoundShape::Opaque => Vec::new(),
        }
    }

    /// A new copy's life. The jitter keeps copies loaded together from expiring together.
    pub fn fresh_life(&self) -> Duration {
        self.config.cache_ttl.mul_f64(1.0 - fastrand::f64() / 10.0)
    }

    /// The same, but no longer than a row that has yet to expire.
    pub fn life_of_copy(&self, row_expiry: Option<i64>, now_ms: i64) -> Duration {
        let left = row_expiry.filter(|&at| at > now_ms).map(|at| (at - now_ms) as u64);
        left.map_or(Duration::MAX, Duration::from_millis).min(self.fresh_life())
    }
}

impl Key {
    /// The values of the lookup's key columns.
    pub fn column_values(&self) -> Vec<Bytes> {
        // A normalised name holds each value as it is, so the values are slices of it.
        let values = self.map.pattern.values(&self.name).unwrap_or_default();
        let value = |&placeholder: &usize| match values.get(placeholder) {
            Some(std::borrow::Cow::Borrowed(value)) => self.name.slice_ref(value),
            other => other.map_or_else(Bytes::new, |value| Bytes::copy_from_slice(value)),
        };
        self.map.placeholder_of.iter().map(value).collect()
    }
}
