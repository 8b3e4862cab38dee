//! The queue's keys in Redis, and the scripts that work on them.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;

use crate::redis::{Call, Link, RedisError, Script};
use crate::resp::{Args, Command, Frame};
use crate::store::encoding::{CopyShape, push_shapes};
use crate::store::scripts::scripts;
use crate::store::{Names, new_token};
use crate::trust::links::ShardLinks;

// A Redis that is out of memory takes no more writes, but must still be drained.
scripts! {
    PEEK = "peek", " flags=allow-oom", "queue";
    LOOK = "look", " flags=allow-oom", "queue";
    ENQUEUE = "enqueue", "", "queue";
    SURVEY = "survey", " flags=no-writes", "queue";
    PAGE = "page", " flags=allow-oom", "queue";
    TAKE = "take", " flags=allow-oom", "queue";
    SETTLE = "settle", " flags=allow-oom", "queue";
}

/// Names this proxy as the holder of a turn, or of the drainer's lease.
pub static PROXY_NAME: LazyLock<String> = LazyLock::new(new_token);

pub fn call(names: &Names, script: &'static Script) -> Call {
    let mut call = names.call(script);
    call.keys(names.queue_keys());
    call
}

/// A FLUSHALL, FLUSHDB or SWAPDB as a command that leaves the queue in place. `database` holds the
/// queue; `None` is the client's own.
pub fn sparing(names: &Names, database: Option<u32>, command: Args) -> Command {
    let (keys, database) =
        (names.queue_keys(), database.map(|n| n.to_string()).unwrap_or_default());
    let count = keys.len().to_string();
    let own = ["EVAL", include_str!("lua/spare.lua"), &count].into_iter();
    let own = own.chain(keys.iter().map(String::as_str)).chain([database.as_str()]);
    Command::new(&own.map(str::as_bytes).chain(command.iter()).collect::<Vec<_>>())
}

/// What the queue holds for some keys at one instant.
pub struct Peeked {
    pub now_ms: i64,
    pub clock: i64,
    pub fence: i64,
    /// For each key its entry, or else its ticket.
    pub found: Vec<Bytes>,
    /// For each key with no entry, its copy, if that was asked for and exists.
    pub copies: Vec<Frame>,
}

/// For a writer. peek.lua describes the arguments.
pub async fn peek(
    links: &ShardLinks,
    names: impl ExactSizeIterator<Item = &Bytes>,
    epoch: &str,
    shapes: &[CopyShape],
    seen_clock: &str,
) -> Result<Peeked, RedisError> {
    let (count, mut call) = (names.len(), call(&links.home().names, &PEEK));
    call.argument("ticket", new_token()).argument("epoch", epoch);
    push_shapes(&mut call, shapes.iter().copied());
    call.argument("seen_clock", seen_clock);
    call.keys(names);
    match links.home().run(&call).await?.items() {
        [
            Frame::Integer(now_ms),
            Frame::Integer(clock),
            Frame::Integer(fence),
            Frame::Array(found),
            copies,
        ] if found.len() == count => Ok(Peeked {
            now_ms: *now_ms,
            clock: *clock,
            fence: *fence,
            found: contents(found),
            copies: copies.items().to_vec(),
        }),
        _ => Err(RedisError::unavailable("an odd reply to the peek script")),
    }
}

/// For a reader: the time, and for each key its entry, or else its ticket if those are wanted.
pub async fn look(
    links: &ShardLinks,
    names: &[&Bytes],
    with_tickets: bool,
) -> Result<(i64, Vec<Bytes>), RedisError> {
    let mut call = call(&links.home().names, &LOOK);
    call.argument("ticket", with_tickets.then(new_token));
    for name in names {
        call.argument("key", name);
    }
    match links.home().run(&call).await?.items() {
        [Frame::Integer(now_ms), Frame::Array(found)] if found.len() == names.len() => {
            Ok((*now_ms, contents(found)))
        }
        _ => Err(RedisError::unavailable("an odd reply to the look script")),
    }
}

fn contents(found: &[Frame]) -> Vec<Bytes> {
    found.iter().map(|frame| frame.bytes().cloned().unwrap_or_default()).collect()
}

/// Whether any proxy has used a queue in this Redis.
pub async fn exists(links: &ShardLinks) -> Result<bool, RedisError> {
    let [state, ..] = links.home().names.queue_keys();
    Ok(links.home().link.call(&["EXISTS", &state]).await? == Frame::Integer(1))
}

/// The state of the whole queue.
#[derive(Clone, Debug, Default)]
pub struct Backlog {
    /// Every write so far has a place in the queue up to this.
    pub(super) clock: i64,
    pub(super) oldest: Option<i64>,
    pub age: Duration,
    pub pending: i64,
    pub rejected: i64,
    /// Why Redis cannot be trusted to keep the queue.
    pub hazard: Option<String>,
}

impl Backlog {
    pub async fn read(link: &Link, names: &Names) -> Result<Self, RedisError> {
        let reply = call(names, &SURVEY).run(link).await?;
        let [now, clock, oldest, pending, rejected, policy] = reply.items() else {
            return Err(RedisError::unavailable("an odd reply to the survey script"));
        };
        let number = |frame: &Frame| frame.integer().unwrap_or(0);
        let age_us = oldest.integer().map_or(0, |oldest| number(now) - oldest);
        let hazard = policy.text().filter(|policy| policy.starts_with("allkeys")).map(|policy| {
            format!(
                "Redis has maxmemory-policy {policy}, which could evict the write-behind queue; \
                 use noeviction or a volatile-* policy"
            )
        });
        Ok(Self {
            clock: number(clock),
            oldest: oldest.integer(),
            age: Duration::from_micros(age_us.max(0) as u64),
            pending: number(pending),
            rejected: number(rejected),
            hazard,
        })
    }
}

/// Whether the queue was written by a version whose format this one does not know.
pub fn is_unknown_format(error: &RedisError) -> bool {
    error.has_code(&["QUEUEFORMAT"])
}
