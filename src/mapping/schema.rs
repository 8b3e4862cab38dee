//! All the maps, and which one a key belongs to.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;

use super::hiding::refuse_hidden_maps;
use super::map::{Key, Map, Relation, Row};
pub use super::route::{Dependent, Route};
use super::routing::{Place, Router};
use super::table::FunctionVersion;
use crate::config::MapConfig;

#[derive(Debug, Default)]
pub struct Schema {
    pub routes: Vec<Route>,
    pub dependents: Vec<Dependent>,
    pub router: Router,
    /// The user's functions that its `where`s and row policies call.
    pub functions: Vec<FunctionVersion>,
}

impl Schema {
    pub(super) fn new(mut routes: Vec<Route>, mut dependents: Vec<Dependent>) -> Self {
        refuse_hidden_maps(&mut routes, &mut dependents);
        Self { router: Router::new(&routes), routes, dependents, functions: Vec::new() }
    }

    /// The schema before the catalog has been read: keys that may be mapped get `reason`.
    pub fn unbound(maps: &[MapConfig], reason: &str) -> Self {
        let routes = maps.iter().map(|config| Route::unusable(config, reason.to_owned())).collect();
        Self::new(routes, Vec::new())
    }

    /// A map that no longer fits its table has no column types to go by. It keeps the keys that it
    /// had, rather than take every key that looks like them.
    pub fn keep_patterns_of(&mut self, earlier: &Self) {
        for route in self.routes.iter_mut().filter(|route| route.map.is_err()) {
            if let Some(known) = earlier.routes.iter().find(|r| r.config.key == route.config.key) {
                route.pattern = known.pattern.clone();
            }
        }
    }

    /// What a client's key is.
    #[inline]
    pub fn place<'k>(&self, key: &'k [u8]) -> Place<'_, 'k> {
        self.router.place(&self.routes, key)
    }

    /// The route that `key` belongs to, and the key's normal form.
    #[inline]
    pub fn route<'k>(&self, key: &'k [u8]) -> Option<(&Route, Cow<'k, [u8]>)> {
        match self.place(key) {
            Place::Mapped(route, name) => Some((route, name)),
            _ => None,
        }
    }

    /// `None` for a key that is unmapped, or whose map cannot be used.
    pub fn key(&self, key: &[u8]) -> Option<Key> {
        let (route, name) = self.route(key)?;
        Some(Key { map: route.map.as_ref().ok()?.clone(), name: Bytes::copy_from_slice(&name) })
    }

    /// The key of a queued write, which may have been queued when its map took more keys.
    pub fn queued_key(&self, name: &[u8]) -> Option<Key> {
        self.key(name).filter(|key| key.map.queues_writes()).or_else(|| {
            let mut maps = self.maps().filter(|map| map.queues_writes());
            let map = maps.find(|map| map.pattern.matches_across_colons(name))?;
            Some(Key { map: map.clone(), name: Bytes::copy_from_slice(name) })
        })
    }

    pub fn maps(&self) -> impl Iterator<Item = &Arc<Map>> {
        self.routes.iter().filter_map(|route| route.map.as_ref().ok())
    }

    pub fn faults(&self) -> impl Iterator<Item = &str> {
        self.routes.iter().filter_map(|route| route.map.as_ref().err().map(String::as_str))
    }

    pub fn dependents_of(&self, relation: &Relation) -> impl Iterator<Item = &Dependent> {
        let oid = relation.table.oid;
        self.dependents.iter().filter(move |dependent| dependent.relation.table.oid == oid)
    }

    /// The tables that any map depends on, each once.
    pub fn relations(&self) -> Vec<&Arc<Relation>> {
        let mut relations: Vec<_> = self.dependents.iter().map(|d| &d.relation).collect();
        relations.sort_by_key(|relation| relation.table.oid);
        relations.dedup_by_key(|relation| relation.table.oid);
        relations
    }

    /// Whether a written table has got its first trigger or cascade.
    pub fn gained_side_effects_since(&self, before: &Self) -> bool {
        let effects = |relation: &Relation| (relation.table.has_triggers, relation.table.cascades);
        let before = before.relations();
        self.relations().into_iter().filter(|now| now.written).any(|now| {
            let was = before.iter().find(|was| was.table.oid == now.table.oid);
            was.is_some_and(|was| effects(was) < effects(now))
        })
    }

    /// The key of `map` that a change to the row with these placeholder values makes stale.
    pub fn render(&self, map: &Arc<Map>, values: &[impl AsRef<[u8]>]) -> Option<Key> {
        if map.loads_rows() {
            // A copy may be stored here, so the key must lead back to this map and row.
            let name = map.pattern.render(values)?;
            let owner = self.route(&name)?.0.map.as_ref().ok()?;
            return Arc::ptr_eq(owner, map).then(|| Key { map: map.clone(), name: name.into() });
        }
        // The application stores under the key that it builds, whichever row that seems to name.
        let built = map.pattern.fill_in(values);
        match self.place(&built) {
            Place::Mapped(..) => self.key(&built).filter(|key| !key.map.loads_rows()),
            Place::PlainAcrossColon(route) => {
                self.router.warn_of_eviction(route);
                Some(Key { map: map.clone(), name: built.into() })
            }
            Place::Plain | Place::Refused(_) => None,
        }
    }

    pub fn key_of_row(&self, dependent: &Dependent, row: &Row) -> Option<Key> {
        let values = dependent.fields.iter().map(|&field| row[field].as_ref());
        self.render(&dependent.map, &values.collect::<Option<Vec<_>>>()?)
    }
}
