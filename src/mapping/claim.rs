//! Claims: what one proxy tells the others of a map, so that those without it leave its keys alone.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use serde::{Deserialize, Serialize};

use super::hiding::covers;
use super::map::{BoundShape, Lookup, Map, Relation};
use super::pattern::Pattern;
use super::prefixes::Prefixes;
use super::schema::{Route, Schema};
use super::stats::Stats;
use super::table::Table;
use crate::config::{MapConfig, PlainKeys};

/// No follower lists it, so a map that has it is never trusted.
pub const STAND_IN_FINGERPRINT: u64 = 0;

/// Redis holds this as JSON, so its fields' names are a format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// As the map spells it.
    pub key: String,
    pub pattern: Pattern,
    pub plain_keys: PlainKeys,
    pub kind: ClaimKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClaimKind {
    Rows,
    Aside { fill_timeout: Duration },
}

impl Claim {
    pub fn of(map: &Map) -> Self {
        Self {
            key: map.config.key.clone(),
            pattern: map.pattern.clone(),
            plain_keys: map.config.plain_keys.clone(),
            kind: match map.loads_rows() {
                true => ClaimKind::Rows,
                false => ClaimKind::Aside { fill_timeout: map.config.fill_timeout },
            },
        }
    }

    pub fn takes(&self, key: &[u8]) -> bool {
        self.pattern.normalise(key).is_some() && !self.plain_keys.contains(key)
    }

    /// Whether it is sure to take every key that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        covers(&self.pattern, &other.pattern)
            && self.plain_keys.globs().iter().all(|glob| other.plain_keys.globs().contains(glob))
    }

    /// For an `aside` claim, a map on no table that is never trusted.
    fn stand_in(&self, plain_keys: &PlainKeys) -> Option<Route> {
        let ClaimKind::Aside { fill_timeout } = self.kind else { return None };
        let relation = Relation { table: Table::default(), fields: Vec::new(), written: false };
        let lookup = Lookup {
            id: usize::MAX,
            relation: Arc::new(relation),
            key_columns: Vec::new(),
            filter: None,
        };
        let plain_keys = PlainKeys::new([self.plain_keys.globs(), plain_keys.globs()].concat());
        let config = MapConfig::stand_in(&self.key, plain_keys, fill_timeout);
        let map = Arc::new(Map {
            config: config.clone(),
            pattern: self.pattern.clone(),
            lookup: Arc::new(lookup),
            placeholder_of: Vec::new(),
            layout: BoundShape::Opaque,
            expires_at: None,
            fingerprint: STAND_IN_FINGERPRINT,
            stats: Stats::of(&self.key),
        });
        Some(Route { config, pattern: self.pattern.clone(), map: Ok(map) })
    }
}

/// The claims of maps that this proxy lacks.
pub struct OtherClaims {
    claims: Vec<Claim>,
    prefixes: Prefixes,
    /// This proxy's own, which overrule any claim.
    plain_keys: PlainKeys,
    extended: ArcSwapOption<Extended>,
}

struct Extended {
    own: Arc<Schema>,
    with_stand_ins: Arc<Schema>,
}

impl OtherClaims {
    pub fn new(claims: Vec<Claim>, plain_keys: PlainKeys) -> Self {
        let prefixes = Prefixes::new(claims.iter().map(|claim| claim.pattern.prefix()));
        Self { claims, prefixes, plain_keys, extended: ArcSwapOption::empty() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Claim> {
        self.claims.iter()
    }

    /// The claim under which `key` stands for a row, unless `schema` has a real map for it.
    pub fn on_row(&self, key: &[u8], schema: &Schema) -> Option<&Claim> {
        let mut candidates = self.prefixes.candidates(key).iter().map(|&nth| &self.claims[nth]);
        let claim = candidates.find(|c| c.kind == ClaimKind::Rows && c.takes(key))?;
        let is_stand_in =
            |route: &Route| route.map.as_ref().is_ok_and(|m| m.fingerprint == STAND_IN_FINGERPRINT);
        let is_lacked = schema.route(key).is_none_or(|(route, _)| is_stand_in(route));
        (is_lacked && !self.plain_keys.contains(key)).then_some(claim)
    }

    /// What clients' commands are judged by: the proxy's own maps, and then an untrusted one for
    /// each `aside` claim.
    pub fn add_stand_ins(&self, own: Arc<Schema>) -> Arc<Schema> {
        if let Some(known) = &*self.extended.load()
            && Arc::ptr_eq(&known.own, &own)
        {
            return known.with_stand_ins.clone();
        }
        let stand_ins = self.iter().filter_map(|claim| claim.stand_in(&self.plain_keys));
        let routes: Vec<_> = own.routes.iter().cloned().chain(stand_ins).collect();
        let with_stand_ins = match routes.len() == own.routes.len() {
            true => own.clone(),
            false => Arc::new(Schema::new(routes, own.dependents.clone())),
        };
        self.extended
            .store(Some(Arc::new(Extended { own, with_stand_ins: with_stand_ins.clone() })));
        with_stand_ins
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Proxies of different versions read each other's claims.
    #[test]
    fn a_claim_keeps_its_form_in_redis() {
        let json = r#"{"key":"s:<id>:<tag>","pattern":{"prefix":"s:","placeholders":[{"key_type":{"Integer":{"max":32767}},"stops_at_colon":false,"followed_by":":"},{"key_type":{"Text":{"max_chars":null}},"stops_at_colon":true,"followed_by":""}]},"plain_keys":["s:*:lock"],"kind":{"Aside":{"fill_timeout":{"secs":5,"nanos":0}}}}"#;
        let claim: Claim = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&claim).unwrap(), json);
        assert!(claim.takes(b"s:1:a"));
        assert!(!claim.takes(b"s:1:lock") && !claim.takes(b"s:1:a:b") && !claim.takes(b"s:x:a"));
    }
}
