//! Whether a proxy of the first release is running.
//!
//! Every proxy subscribes to the channel of changes. Later releases subscribe to a second channel
//! in the same command, so the difference between the two counts is the older proxies.

use crate::redis::RedisError;
use crate::resp::Frame;
use crate::store::Names;
use crate::store::shards::Shard;

/// Requests for acks are published on it.
pub fn format_2_channel(names: &Names) -> String {
    format!("{}:format-2", names.channel)
}

pub async fn has_older_proxies(Shard { link, names, .. }: &Shard) -> Result<bool, RedisError> {
    let reply = link.call(&["PUBSUB", "NUMSUB", &names.channel, &format_2_channel(names)]).await?;
    match reply.items() {
        [_, Frame::Integer(all), _, Frame::Integer(newer)] => Ok(all > newer),
        _ => Err(RedisError::unavailable("an odd reply to PUBSUB NUMSUB")),
    }
}
