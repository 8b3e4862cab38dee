//! What the catalog says about a table.

use serde::Deserialize;

pub mod oid {
    pub const BOOL: u32 = 16;
    pub const BYTEA: u32 = 17;
    pub const INT8: u32 = 20;
    pub const INT2: u32 = 21;
    pub const INT4: u32 = 23;
    pub const TEXT: u32 = 25;
    pub const JSON: u32 = 114;
    pub const FLOAT4: u32 = 700;
    pub const FLOAT8: u32 = 701;
    pub const BPCHAR: u32 = 1042;
    pub const VARCHAR: u32 = 1043;
    pub const DATE: u32 = 1082;
    pub const TIMESTAMP: u32 = 1114;
    pub const TIMESTAMPTZ: u32 = 1184;
    pub const INTERVAL: u32 = 1186;
    pub const NUMERIC: u32 = 1700;
    pub const UUID: u32 = 2950;
    pub const JSONB: u32 = 3802;
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Table {
    pub oid: u32,
    /// Schema-qualified and quoted.
    pub sql_name: String,
    /// `pg_class.relkind`.
    pub kind: char,
    pub columns: Vec<Column>,
    pub unique_indexes: Vec<UniqueIndex>,
    /// The tables that hold its rows: its partitions, or itself.
    pub leaves: Vec<Leaf>,
    pub has_inheritance_children: bool,
    /// Triggers or rules, which may do anything to any row.
    pub has_triggers: bool,
    /// A foreign key to it changes other rows.
    pub cascades: bool,
    pub row_security: bool,
    /// The policies for the proxy's role. `None` if row security is off, or the role bypasses it.
    pub policies: Option<Vec<Policy>>,
    pub time_zone: String,
    /// The session's other settings that an expression may depend on.
    pub settings: String,
    /// What ALTER DATABASE and ALTER ROLE have set for new sessions.
    pub login_settings: String,
    /// The proxy's role, quoted.
    pub sql_role: String,
    pub may_select_all: bool,
    pub may_insert: bool,
    pub may_update: bool,
    pub may_delete: bool,
    /// Changes with any DDL that could change a row's value, or hide a change, without a trace in
    /// the WAL stream.
    pub signature: String,
    pub server_version: u32,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Column {
    pub name: String,
    pub declared_type: String,
    /// The type beneath any domains. Casting to it, not to the declared type, leaves lengths to
    /// the assignment, which refuses what a cast would silently cut.
    pub base_type: String,
    pub base_oid: u32,
    pub modifier: i32,
    pub enum_labels: Option<Vec<String>>,
    pub deterministic: bool,
    pub generated: bool,
    pub identity_always: bool,
    /// A domain, a constraint or a unique index may refuse a value of the right type.
    pub constrained: bool,
    pub may_select: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct UniqueIndex {
    pub columns: Vec<String>,
    pub immediate: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Leaf {
    pub oid: u32,
    pub sql_name: String,
    pub logged: bool,
    /// The columns whose old values the WAL carries.
    pub identity: Vec<String>,
    /// Set while the publication carries all its changes. Differs each time it is added.
    pub membership: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Policy {
    pub oid: u32,
    /// Quoted.
    pub sql_name: String,
    /// `pg_policy.polcmd`.
    pub command: char,
    pub permissive: bool,
    /// Its USING condition, as a node tree.
    pub tree: Option<String>,
}

impl Policy {
    pub const SELECT: char = 'r';
    pub const INSERT: char = 'a';
    pub const UPDATE: char = 'w';
    pub const DELETE: char = 'd';

    pub fn covers(&self, command: char) -> bool {
        self.command == command || self.command == '*'
    }
}

impl Table {
    /// The policies that decide which rows the proxy's role sees.
    pub fn read_policies(&self) -> impl Iterator<Item = &Policy> {
        self.policies.iter().flatten().filter(|policy| policy.covers(Policy::SELECT))
    }

    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn is_partitioned(&self) -> bool {
        self.kind == 'p'
    }

    pub fn is_published(&self) -> bool {
        self.leaves.iter().all(|leaf| leaf.membership.is_some())
    }
}

impl Column {
    pub fn sql_name(&self) -> String {
        quote(&self.name)
    }

    pub fn is_text(&self) -> bool {
        matches!(self.base_oid, oid::TEXT | oid::VARCHAR)
    }

    pub fn is_bytea(&self) -> bool {
        self.base_oid == oid::BYTEA
    }

    /// The largest value of an integer column.
    pub fn integer_max(&self) -> Option<i64> {
        match self.base_oid {
            oid::INT2 => Some(i16::MAX.into()),
            oid::INT4 => Some(i32::MAX.into()),
            oid::INT8 => Some(i64::MAX),
            _ => None,
        }
    }
}

pub fn quote(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}

/// One definition of a function that a `where` or a row policy calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FunctionVersion {
    pub oid: u32,
    /// The transaction that last defined it.
    pub xmin: u32,
}
