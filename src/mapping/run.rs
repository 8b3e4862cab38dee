//! Runs one command on the values or the rows of its keys. It changes nothing: the caller applies
//! the result to a transaction, to the write-behind queue, or to copies.

use std::borrow::Cow;

use bytes::Bytes;
use smallvec::SmallVec;

use super::group::MappedCommand;
use super::map::{Map, Row};
use super::ops::{Edits, ErrorLine, Keys, Value};
use super::shape::Effect;
use crate::resp::{Protocol, Writer};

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
    /// Returns the command's reply, as RESP, and the edits that it asks for.
    pub fn run(
        &self,
        command: &MappedCommand,
        protocol: Protocol,
    ) -> Result<(Vec<u8>, Edits), ErrorLine> {
        let mut reply = Vec::new();
        let edits = command.op.run(command.args(), self, &mut Writer::new(&mut reply, protocol))?;
        Ok((reply, edits))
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

/// The row behind one key of a command.
pub struct KeyRow<'a> {
    pub map: &'a Map,
    /// The values of the key columns.
    pub key_values: Cow<'a, [Bytes]>,
    /// `None` if there is no row.
    pub row: Option<&'a Row>,
    /// The expiry that the command sees.
    pub expires_at: Option<i64>,
    /// Equal for two mentions of one key.
    pub identity: usize,
}

/// What a command does to one of its keys.
pub struct KeyEffect {
    /// The key's position among the command's keys.
    pub nth: usize,
    pub effect: Effect,
    /// The key has a row that has expired, which a write must replace and not update.
    pub expired: bool,
    pub has_live_row: bool,
}

/// Returns the command's reply and its effects. A command applies whole or not at all, so every
/// effect has passed `check`, which also gets its key's position, before the caller sees any.
pub fn run_on_rows(
    command: &MappedCommand,
    rows: &[KeyRow],
    now_ms: i64,
    protocol: Protocol,
    check: impl Fn(usize, &Effect) -> Result<(), String>,
) -> Result<(Vec<u8>, Vec<KeyEffect>), ErrorLine> {
    let values: SmallVec<[_; 2]> = rows.iter().map(|key| key.map.value(key.row?, now_ms)).collect();
    let keys: SmallVec<[_; 2]> = rows
        .iter()
        .zip(&values)
        .map(|(key, value)| KeyState {
            value: value.as_ref(),
            expires_at: key.expires_at,
            identity: key.identity,
        })
        .collect();
    let (reply, edits) = KeyStates { keys: &keys, now_ms }.run(command, protocol)?;

    let mut effects = Vec::with_capacity(edits.len());
    for (nth, edit) in edits {
        let key = &rows[nth];
        let expired = key.row.is_some_and(|row| key.map.has_expired(row, now_ms));
        let live_row = key.row.filter(|_| !expired);
        let effect = key.map.effect(&edit, &key.key_values, live_row, now_ms)?;
        check(nth, &effect)?;
        effects.push(KeyEffect { nth, effect, expired, has_live_row: live_row.is_some() });
    }
    Ok((reply, effects))
}
