//! The values that commands work on, and the edits that they make to them.

use bytes::Bytes;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    String(Bytes),
    /// Never empty.
    Hash(Vec<(Bytes, Bytes)>),
}

impl Value {
    /// A copy that does not keep alive the larger buffer which this may be part of.
    pub fn detached(&self) -> Self {
        let copy = |bytes: &Bytes| Bytes::copy_from_slice(bytes);
        match self {
            Self::String(string) => Self::String(copy(string)),
            Self::Hash(fields) => {
                Self::Hash(fields.iter().map(|(name, value)| (name.clone(), copy(value))).collect())
            }
        }
    }

    /// The bytes of a string, or of all a hash's values.
    pub fn size(&self) -> usize {
        match self {
            Self::String(string) => string.len(),
            Self::Hash(fields) => fields.iter().map(|(_, value)| value.len()).sum(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    Keep,
    Never,
    /// Unix milliseconds.
    At(i64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    Set(Bytes, Expiry),
    /// Each field appears once. `None` removes a field that exists.
    Fields(Vec<(Bytes, Option<Bytes>)>),
    Delete,
    Expire(Expiry),
}

/// The state of a command's keys, numbered in the order that it names them.
pub trait Keys {
    fn now_ms(&self) -> i64;
    fn value(&self, nth: usize) -> Option<&Value>;
    fn expires_at(&self, nth: usize) -> Option<i64>;
    /// Equal for two mentions of one key.
    fn identity(&self, nth: usize) -> usize;
}
