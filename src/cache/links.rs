//! The cache's two connections to Redis: one for scripts, one for invalidations.

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Histogram, counter, histogram};

use super::barrier::Barrier;
use super::scripts::Names;
use crate::redis::{Call, Endpoint, Link, Login, RedisError};
use crate::resp::{Frame, Protocol};

/// A message on the channel.
pub enum Notice<'a> {
    /// These keys were dropped. They are joined by NUL, which no mapped key holds.
    Dropped(&'a [u8]),
    NewEpoch,
    Heartbeat,
    /// The follower is leaving, or has been replaced.
    Election,
}

pub struct Links {
    pub names: Arc<Names>,
    pub scripts: Link,
    pub barrier: Barrier,
    /// Apart from `scripts`, since Redis allows a subscriber only small replies.
    subscriber: Arc<Link>,
    latency: Histogram,
}

impl Links {
    pub async fn open(
        endpoint: &Endpoint,
        names: Arc<Names>,
        read_lease: Duration,
        mut on_notice: impl FnMut(Notice) + Send + 'static,
    ) -> Result<Self, RedisError> {
        let on_push = move |push: Frame| {
            let [kind, _, Frame::String(message)] = push.items() else { return };
            match message.split_first().filter(|_| kind.text() == Some("message")) {
                Some((b'K', keys)) => on_notice(Notice::Dropped(keys)),
                Some((b'B', _)) => on_notice(Notice::Heartbeat),
                Some((b'L', _)) => on_notice(Notice::Election),
                // Whatever a newer proxy means by it, starting afresh is safe.
                Some(_) => on_notice(Notice::NewEpoch),
                None => {}
            }
        };
        let login = Login { protocol: Protocol::Resp3, ..endpoint.own_login.clone() };
        let connection = endpoint.connect(&login).await?;
        let subscriber =
            Arc::new(Link::spawn(connection, endpoint.timeout, Some(Box::new(on_push))));
        // SUBSCRIBE is answered by a push, so the one reply here is the PING's, or a refusal.
        let subscribe = crate::resp::command(&["SUBSCRIBE", &names.channel]);
        subscriber
            .exchange(&[subscribe, crate::resp::command(&["PING", &names.prefix])].concat())
            .await?;
        Ok(Self {
            scripts: endpoint.own_link(endpoint.timeout).await?,
            barrier: Barrier::new(subscriber.clone(), &names.prefix, read_lease),
            subscriber,
            names,
            latency: histogram!("throughline_redis_call_duration_seconds"),
        })
    }

    pub async fn run(&self, call: &Call) -> Result<Frame, RedisError> {
        let started = Instant::now();
        let result = call.run(&self.scripts).await;
        self.latency.record(started.elapsed());
        if result.is_err() {
            counter!("throughline_errors_total", "backend" => "redis").increment(1);
        }
        result
    }

    /// Ends every proxy's epoch, which empties the local caches.
    pub async fn announce_new_epoch(&self) -> Result<(), RedisError> {
        self.scripts.call(&["PUBLISH", &self.names.channel, "E"]).await.map(drop)
    }

    /// Resolves when either connection is lost, and closes the other.
    pub async fn closed(&self) {
        tokio::select! {
            () = self.scripts.closed() => {}
            () = self.subscriber.closed() => {}
        }
        self.close();
    }

    pub fn close(&self) {
        self.scripts.close();
        self.subscriber.close();
    }
}

/// How many proxies listen on the channel.
pub async fn count_proxies(link: &Link, names: &Names) -> Result<i64, RedisError> {
    let listeners = link.call(&["PUBSUB", "NUMSUB", &names.channel]).await?;
    Ok(listeners.items().get(1).and_then(Frame::integer).unwrap_or(0))
}
