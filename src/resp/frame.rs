//! Decodes the replies that the proxy reads for itself.

use bytes::Bytes;

use super::reply::Header;
use super::syntax::{ProtocolError, parse_integer};

/// COMMAND nests deepest, at about ten levels.
const MAX_DEPTH: usize = 32;

/// A reply, with RESP3's types folded into RESP2's: a map is a flat array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Nil,
    Integer(i64),
    String(Bytes),
    Error(String),
    Array(Vec<Frame>),
}

impl Frame {
    /// Decodes the first reply in `bytes`. Strings share its allocation.
    pub fn parse(bytes: &Bytes) -> Result<Self, ProtocolError> {
        Self::parse_at(bytes, &mut 0, 0)
    }

    fn parse_at(bytes: &Bytes, at: &mut usize, depth: usize) -> Result<Self, ProtocolError> {
        let header = Header::read(bytes, *at)?
            .filter(|_| depth < MAX_DEPTH)
            .ok_or_else(|| ProtocolError::new("the reply is cut short or nested too deeply"))?;
        *at = header.next;
        let Some(content) = header.content else {
            return Ok(Self::Nil);
        };
        Ok(match header.kind {
            b'_' => Self::Nil,
            b':' => Self::Integer(
                parse_integer(&bytes[content]).ok_or_else(|| ProtocolError::new("bad integer"))?,
            ),
            b'-' | b'!' => Self::Error(String::from_utf8_lossy(&bytes[content]).into_owned()),
            b'*' | b'~' | b'>' | b'%' | b'|' => {
                let mut children = Vec::with_capacity(header.children.min(1024) as usize);
                for _ in 0..header.children {
                    children.push(Self::parse_at(bytes, at, depth + 1)?);
                }
                match header.kind {
                    b'|' => children.pop().unwrap_or(Self::Nil),
                    _ => Self::Array(children),
                }
            }
            _ => Self::String(bytes.slice(content)),
        })
    }

    pub fn bytes(&self) -> Option<&Bytes> {
        match self {
            Self::String(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn text(&self) -> Option<&str> {
        std::str::from_utf8(self.bytes()?).ok()
    }

    pub fn integer(&self) -> Option<i64> {
        match self {
            Self::Integer(value) => Some(*value),
            Self::String(text) => parse_integer(text),
            _ => None,
        }
    }

    /// An array's items; none for any other reply.
    pub fn items(&self) -> &[Frame] {
        match self {
            Self::Array(items) => items,
            _ => &[],
        }
    }

    /// Looks `name` up in a map, or in an array of names and values.
    pub fn field(&self, name: &str) -> Option<&Frame> {
        let mut pairs = self.items().chunks_exact(2);
        pairs.find(|pair| pair[0].text() == Some(name)).map(|pair| &pair[1])
    }
}
