//! The cache's two connections to each shard: one for scripts, one for invalidations.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, select_all};
use smallvec::SmallVec;

use super::barrier::Barrier;
use super::fleet::format_2_channel;
use crate::redis::{Endpoint, Link, Login, RedisError};
use crate::resp::{Frame, Protocol};
use crate::store::Names;
use crate::store::notice::Notice;
use crate::store::shards::{Shard, Shards};

pub struct ShardLinks {
    pub shards: Shards,
    /// One for each shard.
    listeners: Vec<Arc<Listener>>,
}

struct Listener {
    /// Apart from the scripts' link, since Redis allows a subscriber only small replies.
    subscriber: Arc<Link>,
    barrier: Barrier,
}

/// The barriers of the shards that hold some keys.
pub struct Barriers<'a>(SmallVec<[&'a Barrier; 4]>);

impl ShardLinks {
    /// Keeps the connections of `previous` that still work.
    pub async fn open(
        endpoint: &Endpoint,
        names: &Arc<Names>,
        read_lease: Duration,
        previous: Option<&Self>,
        on_notice: impl Fn(Notice) + Clone + Send + Sync + 'static,
    ) -> Result<Self, RedisError> {
        let shards = Shards::open(endpoint, names, endpoint.timeout, previous.map(|p| &p.shards));
        let (shards, mut opening) = (shards.await?, Vec::new());
        for shard in &shards.all {
            let known = previous.zip(shard.node.as_ref());
            let known =
                known.and_then(|(old, node)| Some(&old.listeners[old.shards.position(node)?]));
            let on_notice = on_notice.clone();
            opening.push(async move {
                if let Some(known) = known.filter(|known| !known.subscriber.is_closed()) {
                    return Ok(known.clone());
                }
                let subscriber = Arc::new(match subscribe(endpoint, shard, on_notice).await {
                    Err(error @ RedisError::Unavailable(_)) if shard.node.is_some() => {
                        Link::failed(error)
                    }
                    result => result?,
                });
                let barrier = Barrier::new(subscriber.clone(), &names.prefix, read_lease);
                Ok(Arc::new(Listener { subscriber, barrier }))
            });
        }
        let listeners = join_all(opening).await.into_iter().collect::<Result<_, RedisError>>()?;
        Ok(Self { shards, listeners })
    }

    pub fn home(&self) -> &Shard {
        self.shards.home()
    }

    #[inline]
    pub fn barriers<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) -> Barriers<'_> {
        if let [only] = &self.listeners[..] {
            return Barriers(SmallVec::from_slice(&[&only.barrier]));
        }
        let mut places: Vec<_> = keys.map(|key| self.shards.place(key)).collect();
        places.sort_unstable();
        places.dedup();
        Barriers(places.into_iter().map(|place| &self.listeners[place].barrier).collect())
    }

    fn all(&self) -> impl Iterator<Item = &Link> {
        let subscribers = self.listeners.iter().map(|listener| &*listener.subscriber);
        self.shards.all.iter().map(|shard| &*shard.link).chain(subscribers)
    }

    /// Resolves when any connection is lost.
    pub async fn closed(&self) {
        let closings: Vec<_> = self.all().map(|link| Box::pin(link.closed())).collect();
        select_all(closings).await;
    }

    pub fn is_closed(&self) -> bool {
        self.all().any(Link::is_closed)
    }

    pub fn close(&self) {
        self.all().for_each(Link::close);
    }
}

impl Barriers<'_> {
    #[inline]
    pub fn cover(&self, arrival: Instant) -> bool {
        self.0.iter().all(|barrier| barrier.covers(arrival))
    }

    pub async fn pass(&self) -> bool {
        if let [only] = self.0[..] {
            return only.pass().await;
        }
        let passing: Vec<_> = self.0.iter().map(|barrier| barrier.pass()).collect();
        Box::pin(join_all(passing)).await.into_iter().all(|passed| passed)
    }
}

async fn subscribe(
    endpoint: &Endpoint,
    Shard { names, node, .. }: &Shard,
    on_notice: impl Fn(Notice) + Send + 'static,
) -> Result<Link, RedisError> {
    let on_push = move |push: Frame| {
        let [kind, _, Frame::String(message)] = push.items() else { return };
        if kind.text() == Some("message")
            && let Some(notice) = Notice::parse(message)
        {
            on_notice(notice);
        }
    };
    let login = Login { protocol: Protocol::Resp3, ..endpoint.own_login.clone() };
    let connection = endpoint.connect_to(node.as_deref(), &login).await?;
    let subscriber = Link::spawn(connection, endpoint.timeout, Some(Box::new(on_push)));
    // SUBSCRIBE is answered by pushes, so the one reply here is the PING's, or a refusal.
    let subscribe = crate::resp::command(&["SUBSCRIBE", &names.channel, &format_2_channel(names)]);
    subscriber
        .exchange(&[subscribe, crate::resp::command(&["PING", &names.prefix])].concat())
        .await?;
    Ok(subscriber)
}
