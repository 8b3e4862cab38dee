//! Keyspace notifications. Unlike other messages they do not cross the cluster bus, so a subscriber
//! needs a connection to every primary.

use futures_util::future::select_all;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::node_links::NodeLinks;
use crate::config::Address;
use crate::redis::connection::Connection;
use crate::redis::error::RedisError;
use crate::redis::link::{Link, PushHandler};
use crate::redis::login::Login;
use crate::resp::{self, Args, Frame, Protocol};

const CHANNEL_PREFIXES: [&[u8]; 2] = [b"__keyspace@", b"__keyevent@"];

/// One client's connections to the primaries other than the one that has all its subscriptions.
#[derive(Default)]
pub struct KeyspaceLinks(Vec<Link>);

/// The channels or patterns of a command by which notifications could come.
pub fn names_in<'a>(command: &str, args: Args<'a>) -> Vec<&'a [u8]> {
    let may_match = |name: &&[u8]| {
        let wildcard = name.iter().position(|byte| b"*?[\\".contains(byte));
        match wildcard.filter(|_| command.starts_with('p')) {
            Some(at) if CHANNEL_PREFIXES.iter().any(|own| own.starts_with(&name[..at])) => true,
            _ => is_notification(name),
        }
    };
    args.iter().skip(1).filter(may_match).collect()
}

fn is_notification(channel: &[u8]) -> bool {
    CHANNEL_PREFIXES.iter().any(|prefix| channel.starts_with(prefix))
}

impl KeyspaceLinks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Connects to each primary but `home`, unless that is done already.
    pub async fn open(&mut self, nodes: &NodeLinks, home: &Address) -> Result<(), RedisError> {
        let Some(client) = nodes.client.as_ref().filter(|_| self.is_empty()) else { return Ok(()) };
        let cluster = &nodes.cluster;
        let (layout, login) = (cluster.layout().await?, nodes.login.clone());
        let login = Login { protocol: Protocol::Resp3, ..login };
        for node in layout.primaries.iter().filter(|node| node.address != *home) {
            let stream = cluster.connector.open(&node.address, &login).await?;
            let connection = Connection { stream, moved: node.moved.clone() };
            let on_push = relay_notifications(client.pushes.clone(), client.overflowed.clone());
            self.0.push(Link::spawn(connection, cluster.command_timeout, Some(on_push)));
        }
        Ok(())
    }

    /// Returns once each node has run the SUBSCRIBE or its like.
    pub async fn send(&self, command: &str, names: &[&[u8]]) -> Result<(), RedisError> {
        let words = [&[command.as_bytes()], names].concat();
        // The confirmations are pushes, so the one reply is the PING's.
        let request = [resp::command(&words), resp::command(&["PING"])].concat();
        for link in &self.0 {
            link.send([&request[..]]).await?;
        }
        Ok(())
    }

    /// Resolves when notifications may have been missed.
    pub async fn lost(&self) {
        if self.is_empty() {
            return std::future::pending().await;
        }
        select_all(self.0.iter().map(|link| Box::pin(link.closed()))).await;
    }
}

/// Any other message reaches the client through its first connection too.
fn relay_notifications(to: mpsc::Sender<Frame>, overflowed: CancellationToken) -> PushHandler {
    Box::new(move |push| {
        let is_wanted = match push.items() {
            [_, .., Frame::String(channel), Frame::String(_)] => is_notification(channel),
            _ => false,
        };
        if is_wanted && to.try_send(push).is_err() {
            overflowed.cancel();
        }
    })
}
