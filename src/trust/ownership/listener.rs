//! How a proxy with no maps hears of other proxies' claims, while it stores and polls nothing.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::claims::Ownership;
use super::fields::claims_channel;
use crate::redis::{Link, Login, RedisError};
use crate::resp;
use crate::resp::{Frame, Protocol};
use crate::store::shards::{Shard, Shards};

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// A refusal may be for good: with no maps, the proxy's user need not be allowed to subscribe.
const LONGEST_PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// Shows up a connection that has died in silence.
const PING_INTERVAL: Duration = Duration::from_secs(10);

pub async fn read_claims(ownership: &Ownership) -> Result<(), RedisError> {
    let shards =
        Shards::open(&ownership.endpoint, &ownership.names, ownership.endpoint.timeout, None)
            .await?;
    let mut fields = HashSet::new();
    for Shard { link, names, .. } in &shards.all {
        let reply = link.call(&["HKEYS", &names.owned]).await?;
        fields.extend(reply.items().iter().filter_map(Frame::text).map(str::to_owned));
    }
    ownership.observe(&fields);
    Ok(())
}

pub async fn wait_for_claims(ownership: &Ownership) {
    let mut pause = RECONNECT_PAUSE;
    while let Err(error) = listen(ownership).await {
        pause = match error {
            RedisError::Refused(_) => LONGEST_PAUSE_AFTER_REFUSAL.min(pause * 2),
            _ => RECONNECT_PAUSE,
        };
        tokio::time::sleep(pause).await;
    }
}

async fn listen(ownership: &Ownership) -> Result<(), RedisError> {
    if ownership.has_claims() {
        return Ok(());
    }
    let (endpoint, news) = (&ownership.endpoint, Arc::new(Notify::new()));
    let login = Login { protocol: Protocol::Resp3, ..endpoint.own_login.clone() };
    let notify = news.clone();
    let on_push = Box::new(move |_| notify.notify_one());
    let link = Link::spawn(endpoint.connect(&login).await?, endpoint.timeout, Some(on_push));
    let ping = resp::command(&["PING", &ownership.names.prefix]);
    // SUBSCRIBE is answered by a push, which leads to the first reading.
    let subscribe = resp::command(&["SUBSCRIBE", &claims_channel(&ownership.names)]);
    link.exchange(&[&subscribe[..], &ping[..]].concat()).await?;
    while !ownership.has_claims() {
        tokio::select! {
            () = news.notified() => read_claims(ownership).await?,
            () = tokio::time::sleep(PING_INTERVAL) => drop(link.exchange(&ping).await?),
            () = link.closed() => return Err(RedisError::unavailable("the connection was lost")),
        }
    }
    Ok(())
}
