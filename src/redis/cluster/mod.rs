//! Redis Cluster, made to look like one server.

mod layout;
mod report;
mod survey;

use std::sync::Arc;

use arc_swap::ArcSwapOption;

pub use self::layout::{Layout, Node, slot_of};
use self::survey::Survey;
use super::connector::Connector;
use super::{Connection, Login, RedisError};
use crate::batch::Batcher;
use crate::net::Address;

pub struct Cluster {
    connector: Arc<Connector>,
    layout: Arc<ArcSwapOption<Layout>>,
    surveys: Batcher<Survey>,
}

impl Cluster {
    pub(super) fn new(
        connector: Arc<Connector>,
        seeds: &[Address],
        login: Login,
        tls: bool,
    ) -> Self {
        let layout = Arc::new(ArcSwapOption::empty());
        let surveys = Batcher::new(Survey {
            connector: connector.clone(),
            login,
            tls,
            seeds: seeds.to_vec(),
            layout: layout.clone(),
            memory: Default::default(),
        });
        Self { connector, layout, surveys }
    }

    /// The layout as the nodes describe it after this call.
    pub async fn survey(&self) -> Result<Arc<Layout>, RedisError> {
        let done = self.surveys.submit((), 1).await;
        done.unwrap_or_else(|_| Err(RedisError::unavailable("shutting down")))
    }

    /// The last known layout.
    pub async fn layout(&self) -> Result<Arc<Layout>, RedisError> {
        match self.layout.load_full() {
            Some(layout) => Ok(layout),
            None => self.survey().await,
        }
    }

    pub async fn connect(&self, node: &Node, login: &Login) -> Result<Connection, RedisError> {
        let stream = self.connector.open(&node.address, login).await?;
        Ok(Connection { stream, moved: node.moved.clone() })
    }
}
