//! How copies of rows travel between Rust and Lua. lua/prelude.lua is the other side.

use bytes::Bytes;

use crate::mapping::map::{BoundShape, Key, Map};
use crate::mapping::ops::Value;
use crate::redis::Call;
use crate::resp::Frame;

/// What kind of copy a key has. `SHAPE` in lua/prelude.lua has the same letters.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum CopyShape {
    String = b's',
    Hash = b'h',
    /// The row is known not to exist.
    Absence = b'a',
    /// There is nothing to store or to read for this key.
    NoCopy = b'x',
}

impl CopyShape {
    /// The shape of the map's rows.
    pub fn of(map: &Map) -> Self {
        if map.is_hash() { Self::Hash } else { Self::String }
    }

    fn of_copy(copy: Option<&Copy>) -> Self {
        match copy.map(|copy| copy.value) {
            None => Self::NoCopy,
            Some(None) => Self::Absence,
            Some(Some(Value::String(_))) => Self::String,
            Some(Some(Value::Hash(_))) => Self::Hash,
        }
    }
}

/// Appends the argument `shapes`, which has a letter for each key.
pub fn push_shapes(call: &mut Call, shapes: impl Iterator<Item = CopyShape>) {
    call.argument("shapes", shapes.map(|shape| shape as u8).collect::<Vec<_>>());
}

/// A value, or a row's absence, and when its copy expires by Redis's clock.
pub struct Copy<'a> {
    pub value: Option<&'a Value>,
    pub deadline_ms: i64,
}

/// Appends the keys, their shapes and their copies, which Lua reads with `next_copy`.
pub fn push_copies(call: &mut Call, copies: Vec<(&Key, Option<Copy>)>) {
    push_shapes(call, copies.iter().map(|(_, copy)| CopyShape::of_copy(copy.as_ref())));
    for (key, copy) in copies {
        call.key(&key.name);
        let Some(Copy { value, deadline_ms }) = copy else { continue };
        call.argument("deadline", deadline_ms);
        match value {
            None => {}
            Some(Value::String(string)) => {
                call.argument("string", string);
            }
            Some(Value::Hash(fields)) => {
                call.argument("field_count", fields.len());
                for (name, value) in fields.iter() {
                    call.argument("field", name).argument("field_value", value);
                }
            }
        }
    }
}

/// The value in a script's reply. Its bytes are copied, so that the local cache does not keep the
/// whole reply alive.
pub fn decode_copy(key: &Key, copy: &Frame) -> Option<Value> {
    match (copy, &key.map.layout) {
        (Frame::String(string), _) => Some(Value::String(Bytes::copy_from_slice(string))),
        (Frame::Array(items), BoundShape::Hash(members)) => {
            // Redis keeps the order only of small hashes, and a hit must answer as a miss does.
            let mut pairs = items.chunks_exact(2).cycle();
            let field = |(name, _): &(Bytes, usize)| {
                let pair =
                    pairs.by_ref().take(items.len() / 2).find(|p| p[0].bytes() == Some(name))?;
                Some((name.clone(), Bytes::copy_from_slice(pair[1].bytes()?)))
            };
            Some(Value::Hash(members.iter().filter_map(field).collect()))
        }
        _ => None,
    }
}
