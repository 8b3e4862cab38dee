//! Turns the nodes' replies into that of one plain server. No I/O.

use bytes::Bytes;

use crate::resp::{Frame, Protocol, Writer, elements, parse_integer};

pub const OK: Bytes = Bytes::from_static(b"+OK\r\n");

pub enum Merge {
    /// Interleaves arrays. For each element of the result, the position of the reply to take it from.
    InOrder(Vec<usize>),
    Concatenate,
    Sum,
    /// The smallest number, or for arrays, the smallest in each position.
    Smallest,
    Largest,
    Random,
    /// The nodes give the same reply, unless one fails.
    Same,
    AnySuccess,
}

impl Merge {
    /// `replies` must not be empty.
    pub fn apply(&self, replies: &[Bytes]) -> Bytes {
        let decides = |reply: &&Bytes| is_error(reply) != matches!(self, Self::AnySuccess);
        if let Some(decisive) = replies.iter().find(decides) {
            return decisive.clone();
        }
        let lists = || replies.iter().map(|reply| elements(reply).unwrap_or_default());
        match self {
            Self::InOrder(places) => {
                let mut lists: Vec<_> = lists().map(Vec::into_iter).collect();
                array(places.iter().filter_map(|&place| lists[place].next()).collect())
            }
            Self::Concatenate => array(lists().flatten().collect()),
            Self::Sum => {
                encode(|out| out.integer(replies.iter().filter_map(|reply| number(reply)).sum()))
            }
            Self::Smallest | Self::Largest => {
                let sign = if matches!(self, Self::Smallest) { 1 } else { -1 };
                let rank = |value: &[u8]| number(value).map(|number| number * sign);
                let best = |a, b| std::cmp::min_by_key(a, b, |value: &&[u8]| rank(value));
                let zip = |a: Vec<_>, b| a.into_iter().zip(b).map(|(a, b)| best(a, b)).collect();
                match lists().reduce(zip).filter(|_| replies[0][0] == b'*') {
                    Some(list) => array(list),
                    None => replies.iter().min_by_key(|r| rank(r)).cloned().unwrap_or_default(),
                }
            }
            Self::Random => {
                let keys = replies.iter().filter(|reply| Frame::parse(reply) != Ok(Frame::Nil));
                fastrand::choice(keys.collect::<Vec<_>>()).unwrap_or(&replies[0]).clone()
            }
            Self::Same | Self::AnySuccess => replies[0].clone(),
        }
    }
}

/// The error for a write of which only some parts succeeded. Any other would say that nothing changed.
pub fn half_done(replies: &[Bytes]) -> Option<Bytes> {
    let failure = replies.iter().find(|reply| is_error(reply))?;
    let cause = String::from_utf8_lossy(failure[1..].trim_ascii_end());
    let line = format!("ERR outcome unknown: only some of the keys' slots took the write: {cause}");
    replies.iter().any(|reply| !is_error(reply)).then(|| error(&line))
}

/// Makes a reply to INFO or HELLO describe a standalone server.
pub fn hide_cluster_mode(command: &str, reply: Bytes) -> Bytes {
    const CLUSTER_MODE: &[u8] = b"$4\r\nmode\r\n$7\r\ncluster\r\n";
    if command == "hello"
        && let Some(at) = memchr::memmem::find(&reply, CLUSTER_MODE)
    {
        let mode = b"$4\r\nmode\r\n$10\r\nstandalone\r\n";
        return [&reply[..at], mode, &reply[at + CLUSTER_MODE.len()..]].concat().into();
    }
    if command == "info"
        && let Ok(Frame::String(text)) = Frame::parse(&reply)
    {
        let text = String::from_utf8_lossy(&text)
            .replace("_mode:cluster\r\n", "_mode:standalone\r\n")
            .replace("\ncluster_enabled:1\r\n", "\ncluster_enabled:0\r\n");
        return encode(|out| {
            out.header(reply[0], text.len());
            out.raw(text.as_bytes());
            out.raw(b"\r\n");
        });
    }
    reply
}

pub fn is_error(reply: &[u8]) -> bool {
    reply.starts_with(b"-")
}

pub fn error(line: &str) -> Bytes {
    encode(|out| out.error(line))
}

pub fn encode(write: impl FnOnce(&mut Writer)) -> Bytes {
    let mut bytes = Vec::new();
    write(&mut Writer::new(&mut bytes, Protocol::Resp2));
    bytes.into()
}

fn array(items: Vec<&[u8]>) -> Bytes {
    encode(|out| {
        out.array(items.len());
        items.iter().for_each(|item| out.raw(item));
    })
}

fn number(reply: &[u8]) -> Option<i64> {
    parse_integer(reply.strip_prefix(b":")?.trim_ascii_end())
}
