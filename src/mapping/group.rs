//! What a client asks of mapped keys at one instant: a command, or the commands of a MULTI.

use std::borrow::Cow;

use super::map::{Key, Map};
use super::ops::{Edit, Keys, Kind, Op, Value};
use crate::resp::{Args, Command, Writer};

#[derive(Debug)]
pub struct MappedCommand {
    pub op: &'static Op,
    /// As the client sent it, less any plain keys.
    pub raw: Command,
    /// One for each key of the command, in order.
    pub keys: Vec<Key>,
}

#[derive(Debug)]
pub struct AtomicGroup {
    pub commands: Vec<MappedCommand>,
    pub watched: Vec<(Key, Watch)>,
    /// Whether the replies are those of EXEC.
    pub is_multi: bool,
}

/// What WATCH found for a key, and EXEC must find again.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    /// 0 if there is no row.
    pub version: u32,
    /// Set if writes could bring the version back, as an insert and a delete do.
    pub mark: Option<Mark>,
}

/// Stands for a token in Redis that such writes remove.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark(pub u64);

impl Watch {
    /// Whether a key that now has this version and this mark is unchanged.
    pub fn holds(&self, version: u32, mark: Option<Mark>) -> bool {
        version == self.version && (self.mark.is_none() || mark == self.mark)
    }
}

/// The version of a key whose row exists. A row that expires changes it without a write.
pub fn watched_version(row_version: u32, has_value: bool) -> u32 {
    if has_value { row_version } else { (row_version ^ (1 << 31)).max(1) }
}

/// What a command can do to a key of a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteScope {
    Nothing,
    /// It may evict the copy or set its life.
    Copy,
    Row,
}

impl Map {
    /// The error is for a command that the map does not allow.
    pub fn write_scope(&self, op: &Op) -> Result<WriteScope, String> {
        Ok(match op.kind {
            Kind::Read | Kind::ReadExpiry => WriteScope::Nothing,
            Kind::Write if !self.writes_rows() => {
                return Err(format!(
                    "ERR map '{}' has mode = \"{}\", so '{}' cannot write it",
                    self.config.key, self.config.mode, op.name
                ));
            }
            Kind::Write => WriteScope::Row,
            Kind::Delete | Kind::Expire if self.deletes_rows() => WriteScope::Row,
            Kind::Delete | Kind::Expire => WriteScope::Copy,
        })
    }

    /// A row's own expiry is not in its copy.
    pub fn needs_row_to_read(&self, op: &Op) -> bool {
        op.kind == Kind::ReadExpiry && self.expires_at.is_some()
    }
}

impl MappedCommand {
    pub fn args(&self) -> Args<'_> {
        self.raw.args()
    }

    pub fn is_blind(&self) -> bool {
        self.op.is_blind(self.args())
    }

    /// Whether it never leaves a missing key missing, except by an error of its own.
    pub fn creates_missing_key(&self) -> bool {
        let args = self.args();
        match self.op.name {
            "set" => !(3..args.len()).any(|at| args.is(at, "xx") || args.is(at, "ifeq")),
            "cas" | "hdel" | "hgetdel" | "setrange" => false,
            _ => self.op.kind == Kind::Write,
        }
    }

    pub fn write_scope(&self) -> WriteScope {
        let scopes = self.keys.iter().filter_map(|key| key.map.write_scope(self.op).ok());
        scopes.max().unwrap_or(WriteScope::Nothing)
    }
}

impl AtomicGroup {
    pub fn single(command: MappedCommand) -> Self {
        Self { commands: vec![command], watched: Vec::new(), is_multi: false }
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        let watched = self.watched.iter().map(|(key, _)| key);
        self.commands.iter().flat_map(|command| &command.keys).chain(watched)
    }

    /// The watched keys that have a mark.
    pub fn marked_keys(&self) -> impl Iterator<Item = &Key> {
        self.watched.iter().filter(|(_, watch)| watch.mark.is_some()).map(|(key, _)| key)
    }

    pub fn is_blind(&self) -> bool {
        self.watched.is_empty() && self.commands.iter().all(MappedCommand::is_blind)
    }

    /// Writes what goes before the replies of its commands.
    pub fn open_reply(&self, out: &mut Writer) {
        if self.is_multi {
            out.array(self.commands.len());
        }
    }

    /// Whether the cache alone cannot serve it.
    pub fn needs_transaction(&self) -> bool {
        let needs_row = |command: &MappedCommand| {
            command.write_scope() == WriteScope::Row
                || command.keys.iter().any(|k| k.map.needs_row_to_read(command.op))
        };
        !self.watched.is_empty() || self.commands.iter().any(needs_row)
    }
}

/// A key as one command sees it.
#[derive(Clone, Copy)]
pub struct KeyState<'a> {
    pub value: Option<&'a Value>,
    pub expires_at: Option<i64>,
    /// Equal for two mentions of one key.
    pub identity: usize,
}

/// The keys of one command.
pub struct KeyStates<'a> {
    pub keys: &'a [KeyState<'a>],
    pub now_ms: i64,
}

impl KeyStates<'_> {
    pub fn run(
        &self,
        command: &MappedCommand,
        out: &mut Writer,
    ) -> Result<Vec<(usize, Edit)>, Cow<'static, str>> {
        command.op.run(command.args(), self, out)
    }
}

impl Keys for KeyStates<'_> {
    fn now_ms(&self) -> i64 {
        self.now_ms
    }

    fn value(&self, nth: usize) -> Option<&Value> {
        self.keys[nth].value
    }

    fn expires_at(&self, nth: usize) -> Option<i64> {
        self.keys[nth].expires_at
    }

    fn identity(&self, nth: usize) -> usize {
        self.keys[nth].identity
    }
}
