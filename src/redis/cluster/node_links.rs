//! Links to the nodes under one login, opened as they are needed.

use std::future::pending;
use std::sync::Arc;
use std::time::Instant;

use dashmap::DashMap;
use futures_util::future::select_all;
use indexmap::IndexMap;
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::layout::{Layout, Node};
use super::state::Cluster;
use crate::config::Address;
use crate::redis::link::{NO_TIMEOUT, PushHandler};
use crate::redis::{Connection, Link, Login, RedisError};
use crate::resp::Frame;

pub struct NodeLinks {
    pub cluster: Arc<Cluster>,
    pub login: Login,
    by_address: DashMap<Address, Arc<Mutex<LinkState>>>,
    /// `None` where clients share the links.
    pub client: Option<ClientState>,
}

/// What is kept when the links are one client's own. They then hold its state in Redis, so a link
/// that is lost is never replaced.
pub struct ClientState {
    /// The commands that gave the connection its state beyond its login, by what they set.
    pub setup: IndexMap<(String, bool), Vec<u8>>,
    /// The CLIENT CACHING that goes before the next command.
    pub caching: Option<Vec<u8>>,
    pub pushes: mpsc::Sender<Frame>,
    /// Cancelled when a push had to be dropped.
    pub overflowed: CancellationToken,
}

#[derive(Default)]
enum LinkState {
    #[default]
    Empty,
    Open(Arc<Link>),
    /// The error is repeated until that time, so that commands do not each wait for a silent node.
    Failed(RedisError, Instant),
}

impl NodeLinks {
    pub fn new(cluster: Arc<Cluster>, login: Login, client: Option<ClientState>) -> Self {
        Self { cluster, login, by_address: DashMap::new(), client }
    }

    pub async fn link(&self, node: &Node) -> Result<Arc<Link>, RedisError> {
        let known = self.by_address.get(&node.address).map(|state| state.clone());
        let state = known
            .unwrap_or_else(|| self.by_address.entry(node.address.clone()).or_default().clone());
        let mut state = state.lock().await;
        match &*state {
            LinkState::Open(link) if !link.is_closed() || self.client.is_some() => {
                return Ok(link.clone());
            }
            LinkState::Failed(error, until) if Instant::now() < *until => return Err(error.clone()),
            _ => {}
        }
        let started = Instant::now();
        let link =
            self.connect(node, None).await.map(|connection| Arc::new(self.spawn(connection)));
        *state = match &link {
            Ok(link) => LinkState::Open(link.clone()),
            Err(error) => LinkState::Failed(error.clone(), Instant::now() + started.elapsed()),
        };
        link
    }

    /// The first node that can be reached.
    pub async fn any<'a>(&self, layout: &'a Layout) -> Result<(&'a Node, Arc<Link>), RedisError> {
        let mut failure = None;
        for node in layout.primaries.iter().filter(|node| node.report.is_self_reported) {
            match self.link(node).await {
                Err(error @ RedisError::Unavailable(_)) => failure = Some(error),
                link => return Ok((node, link?)),
            }
        }
        Err(failure.unwrap_or_else(|| RedisError::unavailable("no primary answers")))
    }

    /// A connection with the same state as the links, but not one of them, on which `then` has succeeded.
    pub async fn connect(
        &self,
        node: &Node,
        then: Option<&[u8]>,
    ) -> Result<Connection, RedisError> {
        let mut setup: Vec<_> =
            self.client.iter().flat_map(|p| p.setup.values()).cloned().collect();
        setup.extend(then.map(<[u8]>::to_vec));
        let stream = self.cluster.connector.open_with(&node.address, &self.login, setup).await?;
        Ok(Connection { stream, moved: node.moved.clone() })
    }

    fn spawn(&self, connection: Connection) -> Link {
        let Some(ClientState { pushes, overflowed, .. }) = &self.client else {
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

    /// The open links. One that is in use is left out, so call this between commands.
    pub fn links(&self) -> Vec<Arc<Link>> {
        let open = |state: &Mutex<LinkState>| match &*state.try_lock().ok()? {
            LinkState::Open(link) => Some(link.clone()),
            _ => None,
        };
        self.by_address.iter().filter_map(|state| open(&state)).collect()
    }

    /// Resolves when one of `links` is lost.
    pub async fn lost(&self) {
        let links = self.links();
        let closings: Vec<_> = links.iter().map(|link| Box::pin(link.closed())).collect();
        if closings.is_empty() { pending().await } else { drop(select_all(closings).await) }
    }
}
