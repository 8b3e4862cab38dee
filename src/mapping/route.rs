//! The two directions of a map: from a key to the map, and from a changed row to a key.

use std::sync::Arc;

use super::map::{Map, Relation};
use super::pattern::Pattern;
use crate::config::MapConfig;

/// A configured pattern, and the map that its keys lead to.
#[derive(Clone, Debug)]
pub struct Route {
    pub config: MapConfig,
    pub pattern: Pattern,
    /// The map, or why it cannot be used.
    pub map: Result<Arc<Map>, String>,
}

/// Says which key of a map a changed row of a table makes stale.
#[derive(Clone, Debug)]
pub struct Dependent {
    pub map: Arc<Map>,
    pub relation: Arc<Relation>,
    /// The field that holds each of the pattern's placeholders.
    pub fields: Vec<usize>,
}

impl Dependent {
    /// Whether changes to some columns leave the key as it is.
    pub fn ignores_columns(&self) -> bool {
        !self.map.config.ignore_columns.is_empty()
            && Arc::ptr_eq(&self.relation, &self.map.lookup.relation)
    }

    pub fn ignores(&self, column: &[u8]) -> bool {
        let is_key = |&field: &usize| self.relation.column_of(field).name.as_bytes() == column;
        self.ignores_columns()
            && self.map.config.ignore_columns.iter().any(|name| name.as_bytes() == column)
            && !self.fields.iter().any(is_key)
    }
}

impl Route {
    pub(super) fn unusable(config: &MapConfig, reason: String) -> Self {
        Self {
            config: config.clone(),
            pattern: Pattern::new(&config.pattern, []),
            map: Err(reason),
        }
    }
}
