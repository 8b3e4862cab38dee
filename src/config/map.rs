//! A `[[map]]`: which keys stand for which rows, and what commands may do to them.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use indexmap::IndexMap;
use serde::Deserialize;

use super::error::ConfigError;
use super::keys::{PlainKeys, Segment, parse_pattern};
use super::reader::Section;
use super::values::{self, duration, one_of};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MapConfig {
    /// The file and line of the map, to start an error message with.
    pub origin: String,
    pub key: String,
    pub pattern: Vec<Segment>,
    /// The keys that it must leave alone, though its pattern may match them.
    pub plain_keys: PlainKeys,
    pub table: TableName,
    pub mode: Mode,
    pub shape: Shape,
    pub filter: Option<String>,
    pub on_del: OnDel,
    pub cache_ttl: Duration,
    pub expires_at_column: Option<String>,
    pub also_evict_on: Vec<AlsoEvictOn>,
    pub ignore_columns: Vec<String>,
    pub fill_timeout: Duration,
    /// `limits.max_value`.
    pub max_value: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TableName {
    pub schema: Option<String>,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    ReadThrough,
    WriteThrough,
    WriteBehind,
    Aside,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    String(String),
    Hash(Vec<Member>),
    Json(Vec<Member>),
    /// Whatever the application stores in an `aside` map.
    Opaque,
}

/// A hash field or a JSON member, and the column behind it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    pub name: String,
    pub column: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OnDel {
    Evict,
    DeleteRow,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AlsoEvictOn {
    pub table: TableName,
    /// Each placeholder of the key, in the key's order, with its column in `table`.
    pub columns: Vec<(String, String)>,
}

impl MapConfig {
    /// For an `aside` map that only other proxies have.
    pub fn stand_in(key: &str, plain_keys: PlainKeys, fill_timeout: Duration) -> Self {
        Self {
            origin: "another proxy".into(),
            key: key.into(),
            pattern: parse_pattern(key).unwrap_or_default(),
            plain_keys,
            table: TableName { schema: None, name: String::new() },
            mode: Mode::Aside,
            shape: Shape::Opaque,
            filter: None,
            on_del: OnDel::Evict,
            cache_ttl: fill_timeout,
            max_value: usize::MAX,
            expires_at_column: None,
            also_evict_on: Vec::new(),
            ignore_columns: Vec::new(),
            fill_timeout,
        }
    }

    /// The columns in its key, in order.
    pub fn placeholders(&self) -> Vec<&str> {
        placeholders(&self.pattern).collect()
    }
}

impl Mode {
    const ALL: [Self; 4] = [Self::ReadThrough, Self::WriteThrough, Self::WriteBehind, Self::Aside];

    /// Whether a key stands for a row, which the proxy loads. If not, the application fills it.
    pub fn loads_rows(self) -> bool {
        self != Self::Aside
    }

    pub fn writes_rows(self) -> bool {
        matches!(self, Self::WriteThrough | Self::WriteBehind)
    }

    /// Whether a write is acknowledged before Postgres has it.
    pub fn queues_writes(self) -> bool {
        self == Self::WriteBehind
    }

    fn name(self) -> &'static str {
        match self {
            Self::ReadThrough => "read-through",
            Self::WriteThrough => "write-through",
            Self::WriteBehind => "write-behind",
            Self::Aside => "aside",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for TableName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (schema, name) = match text.split_once('.') {
            Some((schema, name)) => (Some(schema), name),
            None => (None, text),
        };
        if name.is_empty() || schema == Some("") || text.contains('\0') {
            return Err(format!("{text:?} names no table; write \"table\" or \"schema.table\""));
        }
        Ok(Self { schema: schema.map(str::to_owned), name: name.to_owned() })
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.schema {
            Some(schema) => write!(f, "{schema}.{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

const SETTINGS: &[&str] = &[
    "key",
    "table",
    "mode",
    "string",
    "hash",
    "json",
    "where",
    "on_del",
    "cache_ttl",
    "expires_at_column",
    "also_evict_on",
    "ignore_columns",
    "fill_timeout",
];

pub(super) fn read_all(
    root: &Section,
    key_prefix: &str,
    plain_keys: &PlainKeys,
) -> Result<Vec<MapConfig>, ConfigError> {
    // Otherwise a row could name one of the proxy's own keys, and a change to it would evict that.
    let plain_keys = plain_keys.with_all_under(key_prefix);
    let mut maps: Vec<MapConfig> = Vec::new();
    for section in root.sections("map", SETTINGS)? {
        let map = read(&section, &plain_keys)?;
        if let Some(earlier) = maps.iter().find(|earlier| earlier.key == map.key) {
            let problem =
                format!("{:?} is already mapped at {}; change one key", map.key, earlier.origin);
            return Err(section.error("key", problem));
        }
        if map.key.starts_with(key_prefix) {
            let problem = format!(
                "keys under {key_prefix:?} are the proxy's own; change the key or `redis.key_prefix`"
            );
            return Err(section.error("key", problem));
        }
        maps.push(map);
    }
    Ok(maps)
}

fn read(map: &Section, plain_keys: &PlainKeys) -> Result<MapConfig, ConfigError> {
    let key = map
        .scalar("key", values::text)?
        .ok_or_else(|| map.missing("key", "add a pattern such as key = \"user:<id>\""))?;
    let pattern = parse_pattern(&key).map_err(|problem| map.error("key", problem))?;
    let table = map
        .scalar("table", str::parse)?
        .ok_or_else(|| map.missing("table", "name the table, as in table = \"users\""))?;
    let modes = Mode::ALL.map(|mode| (mode.name(), mode));
    let mode = map.scalar("mode", |text| one_of(text, &modes))?.ok_or_else(|| {
        map.missing("mode", "set it to read-through, write-through, write-behind or aside")
    })?;
    refuse_settings_of_other_modes(map, mode)?;
    let shape = read_shape(map, mode)?;
    let on_del = read_on_del(map, mode)?;
    if map.has("expires_at_column") && on_del != OnDel::DeleteRow && mode != Mode::ReadThrough {
        let problem = "makes rows expire, so it needs a read-through map, or one that writes with \
                       on_del = \"delete-row\"; set that, or remove it";
        return Err(map.error("expires_at_column", problem));
    }
    Ok(MapConfig {
        origin: map.origin(),
        plain_keys: plain_keys.near(&pattern),
        filter: map.scalar("where", values::text)?,
        cache_ttl: map.scalar("cache_ttl", duration)?.unwrap_or(Duration::from_hours(1)),
        expires_at_column: map.scalar("expires_at_column", values::text)?,
        also_evict_on: read_also_evict_on(map, &pattern)?,
        ignore_columns: map
            .structured("ignore_columns", "a list such as [\"updated_at\"]")?
            .unwrap_or_default(),
        fill_timeout: map.scalar("fill_timeout", duration)?.unwrap_or(Duration::from_secs(5)),
        max_value: usize::MAX,
        key,
        pattern,
        table,
        mode,
        shape,
        on_del,
    })
}

fn placeholders(pattern: &[Segment]) -> impl Iterator<Item = &str> {
    pattern.iter().filter_map(Segment::column)
}

fn refuse_settings_of_other_modes(map: &Section, mode: Mode) -> Result<(), ConfigError> {
    let restricted = [
        ("where", Mode::ReadThrough),
        ("also_evict_on", Mode::Aside),
        ("ignore_columns", Mode::Aside),
        ("fill_timeout", Mode::Aside),
    ];
    match restricted.into_iter().find(|&(name, only)| map.has(name) && mode != only) {
        None => Ok(()),
        Some((name, only)) => {
            Err(map.error(name, format!("is for {only} maps only; remove it, or change `mode`")))
        }
    }
}

fn read_shape(map: &Section, mode: Mode) -> Result<Shape, ConfigError> {
    let given: Vec<_> =
        ["string", "hash", "json"].into_iter().filter(|name| map.has(name)).collect();
    match (mode, given.as_slice()) {
        (Mode::Aside, []) => Ok(Shape::Opaque),
        (Mode::Aside, [name, ..]) => {
            Err(map.error(name, "an aside map holds what the application stores; remove it"))
        }
        (_, [first, second, ..]) => {
            Err(map.error(second, format!("a map has one shape; remove it or `{first}`")))
        }
        (_, ["hash"]) => read_members(map, "hash").map(Shape::Hash),
        (_, ["json"]) => read_members(map, "json").map(Shape::Json),
        _ => map.scalar("string", values::text)?.map(Shape::String).ok_or_else(|| {
            ConfigError::new(format!(
                "{}: the map has no shape; add string = \"column\", hash = [\"column\", ...] \
                 or json = [\"column\", ...]",
                map.origin()
            ))
        }),
    }
}

fn read_members(map: &Section, shape: &str) -> Result<Vec<Member>, ConfigError> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Members {
        Listed(Vec<String>),
        Renamed(IndexMap<String, String>),
    }

    let expected = "a list such as [\"name\"], or a table such as { fullName = \"name\" }";
    let members: Vec<_> = match map.structured(shape, expected)? {
        Some(Members::Listed(columns)) => {
            columns.into_iter().map(|column| Member { name: column.clone(), column }).collect()
        }
        Some(Members::Renamed(pairs)) => {
            pairs.into_iter().map(|(name, column)| Member { name, column }).collect()
        }
        None => Vec::new(),
    };
    if members.is_empty() {
        return Err(map.error(shape, format!("lists no column; write {expected}")));
    }
    let mut columns = HashSet::new();
    match members.iter().find(|member| !columns.insert(&member.column)) {
        Some(Member { column, .. }) => {
            Err(map.error(shape, format!("has the column {column:?} twice; list it once")))
        }
        None => Ok(members),
    }
}

fn read_on_del(map: &Section, mode: Mode) -> Result<OnDel, ConfigError> {
    let choices = [("evict", OnDel::Evict), ("delete-row", OnDel::DeleteRow)];
    match (map.scalar("on_del", |text| one_of(text, &choices))?, mode.writes_rows()) {
        (Some(on_del), true) => Ok(on_del),
        (None, true) => Err(map.missing(
            "on_del",
            "add on_del = \"evict\" if DEL only invalidates the cached copy, \
             or on_del = \"delete-row\" if it deletes the row",
        )),
        (Some(OnDel::DeleteRow), false) => Err(map.error(
            "on_del",
            format!("{mode} maps never change a row; remove it, or change `mode`"),
        )),
        (_, false) => Ok(OnDel::Evict),
    }
}

fn read_also_evict_on(map: &Section, pattern: &[Segment]) -> Result<Vec<AlsoEvictOn>, ConfigError> {
    let known: Vec<_> = ["table"].into_iter().chain(placeholders(pattern)).collect();
    let read_entry = |entry: &Section| {
        let table = entry
            .scalar("table", str::parse)?
            .ok_or_else(|| entry.missing("table", "name the table whose changes evict the key"))?;
        let columns = placeholders(pattern).map(|placeholder| {
            let advice = format!("name the column of {table} that holds <{placeholder}>");
            let column = entry.scalar(placeholder, values::text)?;
            Ok((placeholder.to_owned(), column.ok_or_else(|| entry.missing(placeholder, &advice))?))
        });
        Ok(AlsoEvictOn { columns: columns.collect::<Result<_, ConfigError>>()?, table })
    };
    map.sections("also_evict_on", &known)?.iter().map(read_entry).collect()
}
