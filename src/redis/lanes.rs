//! The connections that clients share: one for each user, database and protocol.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::{Endpoint, Link, Login, RedisError};

/// Every client that asks during one attempt to connect gets that attempt's result.
type Lane = Shared<BoxFuture<'static, Result<Arc<Link>, RedisError>>>;

pub struct Lanes {
    endpoint: Arc<Endpoint>,
    timeout: Duration,
    lanes: DashMap<Login, Lane>,
}

impl Lanes {
    pub fn new(endpoint: Arc<Endpoint>, timeout: Duration) -> Self {
        Self { endpoint, timeout, lanes: DashMap::new() }
    }

    pub async fn get(&self, login: &Login) -> Result<Arc<Link>, RedisError> {
        let lane = {
            let mut lane = self.lanes.entry(login.clone()).or_insert_with(|| self.open(login));
            if lane.peek().is_some_and(|link| link.as_ref().map_or(true, |link| link.is_closed())) {
                *lane = self.open(login);
            }
            lane.clone()
        };
        lane.await
    }

    /// Closes the lanes that no client holds. Their number is then bounded by that of the clients.
    pub fn close_unused(&self) {
        let in_use = |link: &Arc<Link>| Arc::strong_count(link) > 1;
        self.lanes.retain(|_, lane| lane.peek().is_none_or(|link| link.as_ref().is_ok_and(in_use)));
    }

    fn open(&self, login: &Login) -> Lane {
        let (endpoint, login, timeout) = (self.endpoint.clone(), login.clone(), self.timeout);
        let connect = async move {
            Ok(Arc::new(match &endpoint.cluster {
                Some(cluster) => cluster.lane(&login).await?,
                None => Link::spawn(endpoint.connect(&login).await?, timeout, None),
            }))
        };
        connect.boxed().shared()
    }
}
