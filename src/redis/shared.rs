//! The connections that carry clients' ordinary commands.
//!
//! Clients with the same user, database and protocol share one. A pipeline whose replies could hold
//! the others up borrows a connection instead, and has that to itself until it is answered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::cluster::routed_link;
use super::endpoint::Endpoint;
use super::error::RedisError;
use super::link::Link;
use super::login::Login;

/// Every client that asks during one attempt to connect gets that attempt's result.
type SharedConnection = Shared<BoxFuture<'static, Result<Arc<Link>, RedisError>>>;

pub struct SharedConnections {
    endpoint: Arc<Endpoint>,
    timeout: Duration,
    shared: DashMap<Login, SharedConnection>,
    /// A client borrows one at a time, so there are never more than there have lately been clients.
    spare: DashMap<Login, Vec<Spare>>,
}

struct Spare {
    link: Link,
    idle_since: Instant,
}

impl SharedConnections {
    pub fn new(endpoint: Arc<Endpoint>, timeout: Duration) -> Self {
        Self { endpoint, timeout, shared: DashMap::new(), spare: DashMap::new() }
    }

    pub async fn get(&self, login: &Login) -> Result<Arc<Link>, RedisError> {
        let connection = {
            let mut known = self.shared.entry(login.clone()).or_insert_with(|| self.open(login));
            let outcome = known.peek();
            if outcome.is_some_and(|link| link.as_ref().map_or(true, |link| link.is_closed())) {
                *known = self.open(login);
            }
            known.clone()
        };
        connection.await
    }

    /// A connection that nobody else uses until it is given back.
    pub async fn borrow(&self, login: &Login) -> Result<Link, RedisError> {
        while let Some(spare) = self.spare.get_mut(login).and_then(|mut spare| spare.pop()) {
            if !spare.link.is_closed() {
                return Ok(spare.link);
            }
        }
        Ok(match &self.endpoint.cluster {
            Some(cluster) => routed_link(cluster, login).await?,
            None => Link::spawn_unshared(self.endpoint.connect(login).await?, self.timeout),
        })
    }

    /// The link must owe no reply.
    pub fn give_back(&self, login: &Login, link: Link) {
        let spare = Spare { link, idle_since: Instant::now() };
        self.spare.entry(login.clone()).or_default().push(spare);
    }

    /// Closes the shared connections that no client holds, and the spare ones that have been idle
    /// for `idle_limit`.
    pub fn close_unused(&self, idle_limit: Duration) {
        let in_use = |link: &Arc<Link>| Arc::strong_count(link) > 1;
        self.shared
            .retain(|_, known| known.peek().is_none_or(|link| link.as_ref().is_ok_and(in_use)));
        self.spare.retain(|_, spare| {
            spare.retain(|spare| spare.idle_since.elapsed() < idle_limit);
            !spare.is_empty()
        });
    }

    fn open(&self, login: &Login) -> SharedConnection {
        let (endpoint, login, timeout) = (self.endpoint.clone(), login.clone(), self.timeout);
        let connect = async move {
            Ok(Arc::new(match &endpoint.cluster {
                Some(cluster) => routed_link(cluster, &login).await?,
                None => Link::spawn(endpoint.connect(&login).await?, timeout, None),
            }))
        };
        connect.boxed().shared()
    }
}
