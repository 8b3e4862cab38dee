//! Links to the nodes under one login, opened as they are needed.

use std::future::pending;
use std::sync::Arc;
use std::time::Instant;

use dashmap::DashMap;
use futures_util::future::select_all;
use indexmap::IndexMap;
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::{Cluster, Layout, Node};
use crate::net::Address;
use crate::redis::link::{NO_TIMEOUT, PushHandler};
use crate::redis::{Connection, Link, Login, RedisError};
use crate::resp::Frame;

pub struct Pool {
    pub cluster: Arc<Cluster>,
    pub login: Login,
    seats: DashMap<Address, Arc<Mutex<Seat>>>,
    /// `None` where clients share the links.
    pub private: Option<Private>,
}

/// The links of one client. They hold its state, so none is ever replaced.
pub struct Private {
    /// The commands that gave the connection its state beyond its login, by what they set.
    pub greeting: IndexMap<(String, bool), Vec<u8>>,
    /// The CLIENT CACHING that goes before the next command.
    pub caching: Option<Vec<u8>>,
    pub pushes: mpsc::Sender<Frame>,
    /// Cancelled when a push had to be dropped.
    pub overflowed: CancellationToken,
}

#[derive(Default)]
enum Seat {
    #[default]
    Empty,
    Open(Arc<Link>),
    /// Stands until then, so that commands do not each wait for a silent node in turn.
    Failed(RedisError, Instant),
}

impl Pool {
    pub fn new(cluster: Arc<Cluster>, login: Login, private: Option<Private>) -> Self {
        Self { cluster, login, seats: DashMap::new(), private }
    }

    pub async fn link(&self, node: &Node) -> Result<Arc<Link>, RedisError> {
        let known = self.seats.get(&node.address).map(|seat| seat.clone());
        let seat =
            known.unwrap_or_else(|| self.seats.entry(node.address.clone()).or_default().clone());
        let mut seat = seat.lock().await;
        match &*seat {
            Seat::Open(link) if !link.is_closed() || self.private.is_some() => {
                return Ok(link.clone());
            }
            Seat::Failed(error, until) if Instant::now() < *until => return Err(error.clone()),
            _ => {}
        }
        let started = Instant::now();
        let link =
            self.connect(node, None).await.map(|connection| Arc::new(self.spawn(connection)));
        *seat = match &link {
            Ok(link) => Seat::Open(link.clone()),
            Err(error) => Seat::Failed(error.clone(), Instant::now() + started.elapsed()),
        };
        link
    }

    /// The first node that can be reached.
    pub async fn any<'a>(&self, layout: &'a Layout) -> Result<(&'a Node, Arc<Link>), RedisError> {
        let mut failure = None;
        for node in layout.primaries.iter().filter(|node| node.report.first_hand) {
            match self.link(node).await {
                Err(error @ RedisError::Unavailable(_)) => failure = Some(error),
                link => return Ok((node, link?)),
            }
        }
        Err(failure.unwrap_or_else(|| RedisError::unavailable("no primary answers")))
    }

    /// A connection with this pool's state, outside the pool, on which `then` has succeeded.
    pub async fn connect(
        &self,
        node: &Node,
        then: Option<&[u8]>,
    ) -> Result<Connection, RedisError> {
        let mut greeting: Vec<_> =
            self.private.iter().flat_map(|p| p.greeting.values()).cloned().collect();
        greeting.extend(then.map(<[u8]>::to_vec));
        let stream = self.cluster.connector.open_with(&node.address, &self.login, greeting).await?;
        Ok(Connection { stream, moved: node.moved.clone() })
    }

    fn spawn(&self, connection: Connection) -> Link {
        let Some(Private { pushes, overflowed, .. }) = &self.private else {
            return Link::spawn(connection, self.cluster.command_timeout, None);
        };
        let (pushes, overflowed) = (pushes.clone(), overflowed.clone());
        let on_push: PushHandler = Box::new(move |push| {
            if pushes.try_send(push).is_err() {
                overflowed.cancel();
            }
        });
        Link::spawn(connection, NO_TIMEOUT, Some(on_push))
    }

    /// The links so far. For a private pool, between its commands.
    pub fn links(&self) -> Vec<Arc<Link>> {
        let open = |seat: &Mutex<Seat>| match &*seat.try_lock().ok()? {
            Seat::Open(link) => Some(link.clone()),
            _ => None,
        };
        self.seats.iter().filter_map(|seat| open(&seat)).collect()
    }

    /// Resolves when one of `links` is lost.
    pub async fn lost(&self) {
        let links = self.links();
        let closings: Vec<_> = links.iter().map(|link| Box::pin(link.closed())).collect();
        if closings.is_empty() { pending().await } else { drop(select_all(closings).await) }
    }
}
