//! Binds configured maps to what the catalog says.

use std::collections::HashMap;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::fit::{self, value_columns};
use super::key_type::KeyType;
use super::map::{BoundShape, Field, Form, Lookup, Map, Relation};
use super::pattern::Pattern;
use super::routing::key_rules;
use super::schema::{Dependent, Route, Schema};
use super::stats::Stats;
use super::table::{FunctionVersion, Table};
use crate::config::{Config, MapConfig, Shape, Source, TableName};

pub type Tables = HashMap<TableName, Table>;

/// A table whose changes make a map stale, with the column that holds each placeholder.
type Origin<'a> = (&'a Table, Vec<&'a str>);

/// What Postgres says of a map's `where` and row policies.
#[derive(Default, PartialEq, Eq)]
pub struct ConditionCheck {
    pub fault: Option<String>,
    /// The user's functions that they call.
    pub functions: Vec<FunctionVersion>,
}

impl ConditionCheck {
    /// The first fault is the one that is reported.
    pub fn refuse(&mut self, fault: String) {
        self.fault.get_or_insert(fault);
    }
}

/// Every table that the maps name.
pub fn table_names(maps: &[MapConfig]) -> Vec<&TableName> {
    let mut names = Vec::new();
    for map in maps {
        for name in [&map.table].into_iter().chain(map.also_evict_on.iter().map(|a| &a.table)) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
    }
    names
}

/// A map that does not fit becomes a route that says why. `verdicts` are by the map's position.
pub fn bind(config: &Config, tables: &Tables, verdicts: &HashMap<usize, ConditionCheck>) -> Schema {
    let check = |(position, map)| match verdicts.get(&position).and_then(|v| v.fault.as_ref()) {
        Some(fault) => Err(fault.clone()),
        None => origins(map, config, tables),
    };
    let checked: Vec<_> = config.maps.iter().enumerate().map(check).collect();
    let fitting = config.maps.iter().zip(&checked).filter_map(|(m, o)| Some((m, o.as_ref().ok()?)));
    let mut binder = Binder {
        config,
        relations: relations(fitting),
        lookups: Vec::new(),
        routes: Vec::new(),
        dependents: Vec::new(),
    };
    for (position, (map, origins)) in config.maps.iter().zip(&checked).enumerate() {
        let functions = verdicts.get(&position).map_or(&[][..], |verdict| &verdict.functions);
        let route = match origins {
            Ok(origins) => binder.bind(map, origins, functions),
            Err(fault) => {
                Route::unusable(map, format!("{}: map '{}': {fault}", map.origin, map.key))
            }
        };
        binder.routes.push(route);
    }
    let mut schema = Schema::new(binder.routes, binder.dependents);
    schema.functions = verdicts.values().flat_map(|verdict| verdict.functions.clone()).collect();
    schema
}

/// The map's own table comes first.
fn origins<'a>(
    map: &'a MapConfig,
    config: &Config,
    tables: &'a Tables,
) -> Result<Vec<Origin<'a>>, String> {
    let find = |name: &TableName| tables.get(name).ok_or_else(|| fit::no_such_table(name));
    let source = config.changes.source;
    let own = find(&map.table)?;
    fit::check_map(map, own, source)?;
    let mut origins = vec![(own, map.placeholders())];
    for also in &map.also_evict_on {
        let column_for = |placeholder: &'a str| {
            let renamed = also.columns.iter().find(|(name, _)| name == placeholder);
            renamed.map_or(placeholder, |(_, column)| column.as_str())
        };
        let columns: Vec<_> = map.placeholders().into_iter().map(column_for).collect();
        let table = find(&also.table)?;
        fit::check_source(table, &columns, source)?;
        origins.push((table, columns));
    }
    // Last, so that nobody alters a table for a map that is wrong anyway.
    if source == Source::Wal {
        origins.iter().try_for_each(|(table, key)| fit::check_identity(table, key))?;
    }
    Ok(origins)
}

fn relations<'a>(
    maps: impl Iterator<Item = (&'a MapConfig, &'a Vec<Origin<'a>>)>,
) -> HashMap<u32, Arc<Relation>> {
    let mut relations = HashMap::new();
    for (map, origins) in maps {
        for (nth, (table, key)) in origins.iter().enumerate() {
            let relation = relations.entry(table.oid).or_insert_with(|| Relation {
                table: (*table).clone(),
                fields: Vec::new(),
                written: false,
            });
            let mut needed: Vec<_> = key.iter().map(|&column| (column, Form::Text)).collect();
            if nth == 0 {
                relation.written |= map.mode.writes_rows();
                needed.extend(value_columns(map).into_iter().map(|c| (c, value_form(map))));
                needed.extend(map.expires_at_column.as_deref().map(|c| (c, Form::UnixMillis)));
            }
            for (name, form) in needed {
                let field = Field { column: checked_column(table, name), form };
                if !relation.fields.contains(&field) {
                    relation.fields.push(field);
                }
            }
        }
    }
    relations.into_iter().map(|(oid, relation)| (oid, Arc::new(relation))).collect()
}

fn value_form(map: &MapConfig) -> Form {
    if matches!(map.shape, Shape::Json(_)) { Form::Json } else { Form::Text }
}

fn checked_column(table: &Table, name: &str) -> usize {
    table.column(name).expect("the map was checked against the table")
}

fn field(relation: &Relation, name: &str, form: Form) -> usize {
    let wanted = Field { column: checked_column(&relation.table, name), form };
    relation.fields.iter().position(|field| *field == wanted).expect("every field was collected")
}

/// For the fingerprint: the settings, policies and functions that decide which rows the map has.
/// It is empty for most maps.
fn condition_inputs(map: &MapConfig, table: &Table, functions: &[FunctionVersion]) -> String {
    let has_conditions = map.filter.is_some() || table.policies.is_some() && map.mode.loads_rows();
    if !has_conditions && !fit::expires_in_local_time(map, table) {
        return String::new();
    }
    let policies: Vec<_> = table.read_policies().map(|policy| policy.oid).collect();
    let functions: Vec<_> =
        functions.iter().map(|function| (function.oid, function.xmin)).collect();
    serde_json::json!([table.time_zone, table.settings, table.login_settings, policies, functions])
        .to_string()
}

struct Binder<'a> {
    config: &'a Config,
    relations: HashMap<u32, Arc<Relation>>,
    lookups: Vec<Arc<Lookup>>,
    routes: Vec<Route>,
    dependents: Vec<Dependent>,
}

impl Binder<'_> {
    fn bind(
        &mut self,
        config: &MapConfig,
        origins: &[Origin],
        functions: &[FunctionVersion],
    ) -> Route {
        let (table, key) = &origins[0];
        let relation = self.relations[&table.oid].clone();
        let columns: Vec<_> = key.iter().map(|name| checked_column(table, name)).collect();
        let types = columns.iter().filter_map(|&column| KeyType::of(&table.columns[column]));
        let pattern = Pattern::new(&config.pattern, types);
        let mut placeholder_of: Vec<_> = (0..columns.len()).collect();
        placeholder_of.sort_by_key(|&placeholder| columns[placeholder]);
        let key_columns = placeholder_of.iter().map(|&placeholder| columns[placeholder]).collect();

        let value = |column: &str| field(&relation, column, value_form(config));
        let layout = match &config.shape {
            Shape::String(column) => BoundShape::String(value(column)),
            Shape::Hash(members) => BoundShape::Hash(
                members.iter().map(|m| (m.name.clone().into(), value(&m.column))).collect(),
            ),
            Shape::Json(members) => BoundShape::Json(
                members.iter().map(|m| (m.name.clone(), value(&m.column))).collect(),
            ),
            Shape::Opaque => BoundShape::Opaque,
        };
        let expires_at = config.expires_at_column.as_ref();
        let map = Arc::new(Map {
            config: config.clone(),
            fingerprint: self.fingerprint(config, &pattern, origins, functions),
            pattern: pattern.clone(),
            placeholder_of,
            layout,
            expires_at: expires_at.map(|column| field(&relation, column, Form::UnixMillis)),
            lookup: self.lookup(relation, key_columns, config.filter.clone()),
            stats: Stats::of(&config.key),
        });
        for (table, columns) in origins {
            let relation = self.relations[&table.oid].clone();
            let fields = columns.iter().map(|name| field(&relation, name, Form::Text)).collect();
            self.dependents.push(Dependent { map: map.clone(), relation, fields });
        }
        Route { config: config.clone(), pattern, map: Ok(map) }
    }

    fn lookup(
        &mut self,
        relation: Arc<Relation>,
        key_columns: Vec<usize>,
        filter: Option<String>,
    ) -> Arc<Lookup> {
        let same = |known: &&Arc<Lookup>| {
            Arc::ptr_eq(&known.relation, &relation)
                && known.key_columns == key_columns
                && known.filter == filter
        };
        if let Some(known) = self.lookups.iter().find(same) {
            return known.clone();
        }
        let lookup = Arc::new(Lookup { id: self.lookups.len(), relation, key_columns, filter });
        self.lookups.push(lookup.clone());
        lookup
    }

    /// Covers all that decides a copy's bytes, or whether a change reaches it.
    fn fingerprint(
        &self,
        map: &MapConfig,
        pattern: &Pattern,
        origins: &[Origin],
        functions: &[FunctionVersion],
    ) -> u64 {
        // An earlier map may take some of this pattern's keys.
        let overlapping = |other: &&Pattern| {
            other.prefix().starts_with(pattern.prefix())
                || pattern.prefix().starts_with(other.prefix())
        };
        let earlier = self.routes.iter().map(|route| &route.pattern).filter(overlapping);
        let members: Vec<_> = match &map.shape {
            Shape::Hash(members) | Shape::Json(members) => {
                members.iter().map(|m| &m.name).collect()
            }
            _ => Vec::new(),
        };
        let description = serde_json::json!([
            [key_rules(map, pattern), map.filter, map.expires_at_column, map.ignore_columns],
            [!map.mode.loads_rows(), map.mode.queues_writes(), map.fill_timeout],
            [matches!(map.shape, Shape::Json(_)), members, value_columns(map)],
            earlier.map(Pattern::description).collect::<Vec<_>>(),
            [self.config.changes.source == Source::Wal],
            self.config.local_cache.older_read_lease,
            origins.iter().map(|(table, key)| (&table.signature, key)).collect::<Vec<_>>(),
        ]);
        let digest = Sha256::digest(
            description.to_string() + &condition_inputs(map, origins[0].0, functions),
        );
        digest.iter().take(8).fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    }
}
