//! The connection on which one shard announces changes, and on which acks and requests for them arrive.

use std::sync::Arc;
use std::time::Duration;

use super::barrier::Barrier;
use super::fleet::format_2_channel;
use super::leases::{AckChannel, Acks, clock};
use crate::redis::{Endpoint, Link, Login, RedisError};
use crate::resp::{self, Frame, Protocol};
use crate::store::notice::Notice;
use crate::store::shards::Shard;

pub struct Listener {
    /// Apart from the scripts' link, since Redis allows a subscriber only small replies.
    pub subscriber: Arc<Link>,
    pub barrier: Arc<Barrier>,
    pub acks: Arc<Acks>,
    /// By the clock of leases.
    pub connected: Duration,
}

impl Listener {
    /// A Cluster node that is out of reach gets a link that has failed.
    pub async fn open(
        endpoint: &Endpoint,
        shard: &Shard,
        on_notice: impl Fn(Notice) + Send + 'static,
    ) -> Result<Self, RedisError> {
        let acks = Arc::<Acks>::default();
        let subscriber = match subscribe(endpoint, shard, acks.clone(), on_notice).await {
            Err(error @ RedisError::Unavailable(_)) if shard.node.is_some() => {
                Arc::new(Link::failed(error))
            }
            result => result?,
        };
        let barrier = Arc::new(Barrier::new(subscriber.clone(), &shard.names.prefix));
        Ok(Self { subscriber, barrier, acks, connected: clock::now() })
    }
}

async fn subscribe(
    endpoint: &Endpoint,
    Shard { names, node, link, .. }: &Shard,
    acks: Arc<Acks>,
    on_notice: impl Fn(Notice) + Send + 'static,
) -> Result<Arc<Link>, RedisError> {
    let ack_channel = AckChannel::new(names);
    let subscribe =
        resp::command(&["SUBSCRIBE", &names.channel, &format_2_channel(names), &ack_channel.own()]);
    let (link, pause) = (Arc::downgrade(link), endpoint.pause.clone());
    let on_push = move |push: Frame| {
        let [kind, _, Frame::String(message)] = push.items() else { return };
        match message.split_first().filter(|_| kind.text() == Some("message")) {
            Some((b'R', request)) => {
                // A paused Redis holds a PUBLISH, and all that follows it on its connection.
                let link = link.upgrade().filter(|_| !pause.is_on());
                if let Some((link, ack)) = link.zip(ack_channel.answer(request)) {
                    drop(link.send([&ack[..]]));
                }
            }
            Some((b'A', ack)) => acks.receive(ack),
            Some(_) => Notice::parse(message).into_iter().for_each(&on_notice),
            None => {}
        }
    };
    let login = Login { protocol: Protocol::Resp3, ..endpoint.own_login.clone() };
    let connection = endpoint.connect_to(node.as_deref(), &login).await?;
    let subscriber = Arc::new(Link::spawn(connection, endpoint.timeout, Some(Box::new(on_push))));
    // SUBSCRIBE is answered by pushes, so the one reply here is the PING's, or a refusal.
    subscriber.exchange(&[subscribe, resp::command(&["PING", &names.prefix])].concat()).await?;
    Ok(subscriber)
}
