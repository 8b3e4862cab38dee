//! Which map a key belongs to, and what becomes of one that nearly fits.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::pattern::Pattern;
use super::prefixes::Prefixes;
use super::route::Route;
use crate::config::MapConfig;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub enum Place<'s, 'k> {
    /// With the key's normal form.
    Mapped(&'s Route, Cow<'k, [u8]>),
    Plain,
    /// It would fit this `aside` map if a `<name>` crossed a `:`. It is plain Redis, but a change to
    /// the row that it names evicts it.
    PlainAcrossColon(&'s Route),
    Refused(Misfit<'s>),
}

/// Why a key can be taken neither for a row nor for a plain key.
pub enum Misfit<'s> {
    /// It would fit if a `<name>` crossed a `:`. A wrong guess inserts a junk row or loses a write.
    CrossesColon(&'s Route),
    /// It fits, but its normal form is the key of an earlier map.
    NameTaken(&'s Route),
}

#[derive(Debug, Default)]
pub struct Router {
    prefixes: Prefixes,
    /// When each warning was last logged, by the `key` of its map.
    warned: Mutex<HashMap<&'static str, HashMap<String, Instant>>>,
}

impl Router {
    pub(super) fn new(routes: &[Route]) -> Self {
        let prefixes = Prefixes::new(routes.iter().map(|route| route.pattern.prefix()));
        Self { prefixes, warned: Mutex::default() }
    }

    /// `routes` are those that it was made from.
    #[inline]
    pub(super) fn place<'s, 'k>(&self, routes: &'s [Route], key: &'k [u8]) -> Place<'s, 'k> {
        let candidates = || self.prefixes.candidates(key).iter().map(|&nth| &routes[nth]);
        let fit = |route: &'s Route| Some((route, route.pattern.normalise(key)?));
        match candidates().find_map(fit) {
            Some((route, _)) if route.config.plain_keys.contains(key) => Place::Plain,
            Some((route, Cow::Owned(normal))) => self.place_respelled(routes, route, normal),
            Some((route, name)) => Place::Mapped(route, name),
            None => {
                let crosses = |route: &&Route| {
                    route.pattern.stops_at_colons() && route.pattern.matches_across_colons(key)
                };
                match candidates().find(crosses) {
                    None => Place::Plain,
                    Some(route) if route.config.plain_keys.contains(key) => Place::Plain,
                    Some(route) if !route.config.mode.loads_rows() => {
                        Place::PlainAcrossColon(route)
                    }
                    Some(route) => Place::Refused(Misfit::CrossesColon(route)),
                }
            }
        }
    }

    /// The copy would be stored under `normal`, so that name must be this map's as well.
    fn place_respelled<'s, 'k>(
        &self,
        routes: &'s [Route],
        route: &'s Route,
        normal: Vec<u8>,
    ) -> Place<'s, 'k> {
        if route.config.plain_keys.contains(&normal) {
            return Place::Plain;
        }
        let mut candidates = self.prefixes.candidates(&normal).iter().map(|&nth| &routes[nth]);
        match candidates.find(|other| other.pattern.normalise(&normal).is_some()) {
            Some(owner) if std::ptr::eq(owner, route) => Place::Mapped(route, normal.into()),
            _ => Place::Refused(Misfit::NameTaken(route)),
        }
    }

    /// The error for a client.
    pub fn refuse(&self, misfit: Misfit) -> String {
        match misfit {
            Misfit::CrossesColon(route) => {
                self.warn(route, "so commands on it are refused");
                format!(
                    "ERR this key fits the map '{}' only if a placeholder takes a ':'. {}",
                    route.config.key,
                    remedies(route)
                )
            }
            Misfit::NameTaken(route) => format!(
                "ERR this key fits the map '{}', but its usual spelling belongs to an earlier map; \
                 give the two maps different prefixes",
                route.config.key
            ),
        }
    }

    pub fn warn_of_plain_use(&self, route: &Route) {
        self.warn(route, "so it is plain Redis, and a stale value may be stored under it");
    }

    pub(super) fn warn_of_eviction(&self, route: &Route) {
        self.warn(route, "and is evicted because the row that it names has changed");
    }

    /// The key itself is left out, since it may be a session's secret.
    fn warn(&self, route: &Route, outcome: &'static str) {
        let map = &route.config.key;
        {
            // Whoever holds the lock is at the same work, and no command should wait for it.
            let Some(mut warned) = self.warned.try_lock() else { return };
            let warned = warned.entry(outcome).or_default();
            if warned.get(map).is_some_and(|at| at.elapsed() < WARNING_INTERVAL) {
                return;
            }
            warned.insert(map.clone(), Instant::now());
        }
        tracing::warn!(
            "a key fits the map '{map}' only if a placeholder takes a ':', as it did in earlier \
             releases, {outcome}. {}",
            remedies(route)
        );
    }
}

/// What decides which keys a map takes, for its fingerprint. Where the first release took the same
/// keys this is just `key`, as it was then, so that both versions can share the copies.
pub(super) fn key_rules(map: &MapConfig, pattern: &Pattern) -> String {
    let description = pattern.description();
    match map.plain_keys.globs() {
        [] if description == pattern.signature() => map.key.clone(),
        globs => format!("{} as {description} except {globs:?}", map.key),
    }
}

fn remedies(route: &Route) -> String {
    let columns = route.config.placeholders().into_iter().zip(&route.pattern.placeholders);
    let dotted: Vec<_> = columns
        .filter(|(_, placeholder)| placeholder.stops_at_colon)
        .map(|(column, _)| format!("<{column}...>"))
        .collect();
    format!(
        "If it names a row, write {} in the map's key; if not, add a glob for it to plain_keys",
        dotted.join(" or ")
    )
}
