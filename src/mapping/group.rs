//! What a client asks of mapped keys at one instant: a command, or the commands of a MULTI.

use super::map::{Key, Map};
use super::ops::{Blindness, Kind, Op};
use super::watch::Watch;
use crate::resp::{Args, Command};

/// A command, all of whose keys are mapped.
#[derive(Debug)]
pub struct MappedCommand {
    pub op: &'static Op,
    /// As the client sent it, less any plain keys.
    pub raw: Command,
    /// One for each key of the command, in order.
    pub keys: Vec<Key>,
}

/// Commands that take effect together: a single command, or the mapped commands of a MULTI.
#[derive(Debug)]
pub struct AtomicGroup {
    pub commands: Vec<MappedCommand>,
    pub watched: Vec<(Key, Watch)>,
    /// Whether it comes from an EXEC.
    pub is_multi: bool,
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

    /// A copy does not hold its row's expiry, so TTL and its relatives must read the row.
    pub fn needs_row_to_read(&self, op: &Op) -> bool {
        op.kind == Kind::ReadExpiry && self.expires_at.is_some()
    }
}

impl MappedCommand {
    pub fn args(&self) -> Args<'_> {
        self.raw.args()
    }

    pub fn blindness(&self) -> Blindness {
        self.op.blindness(self.args())
    }

    pub fn creates_missing_key(&self) -> bool {
        self.op.creates_missing_key(self.args())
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
        let is_blind = |command: &MappedCommand| command.blindness() != Blindness::NotBlind;
        self.watched.is_empty() && self.commands.iter().all(is_blind)
    }

    /// Adds its writes to the statistics of their maps.
    pub fn count_writes(&self) {
        let writes =
            self.commands.iter().filter(|command| command.write_scope() == WriteScope::Row);
        for key in writes.flat_map(|command| &command.keys) {
            key.map.stats.writes.add(1);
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
