//! Counts the mapped database's keys, with the proxy's own apart.

use bytes::Bytes;

use super::scripts::scripts;
use super::shards::{Shard, Shards};
use crate::redis::RedisError;
use crate::resp::Frame;

scripts! {
    COUNT_KEYS = "count_keys", " flags=no-writes";
}

pub struct KeyCount {
    pub own: i64,
    pub others: i64,
    /// A random key that is not the proxy's.
    pub random: Option<Bytes>,
}

pub async fn count_keys(shards: &Shards) -> Result<KeyCount, RedisError> {
    let call = |shard: &Shard| {
        let (mut call, names) = (shard.call(&COUNT_KEYS), &shard.names);
        call.keys(names.queue_keys());
        call.key(&names.owned).key(&names.ledger).argument("prefix", &names.prefix);
        call
    };
    let replies = shards.run_on_all(call).await?;
    let column = |nth: usize| replies.iter().filter_map(move |reply| reply.items().get(nth));
    let sum = |nth| column(nth).filter_map(Frame::integer).sum();
    let random = fastrand::choice(column(2).filter_map(Frame::bytes).collect::<Vec<_>>());
    Ok(KeyCount { own: sum(0), others: sum(1), random: random.cloned() })
}
