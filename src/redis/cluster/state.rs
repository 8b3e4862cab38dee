//! What all the connections to one Cluster share: its layout, its commands and clients' scripts.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use tokio::sync::{OnceCell, watch};

use super::layout::{Layout, Node};
use super::survey::Survey;
use crate::batch::Batcher;
use crate::config::{Address, RedisConfig};
use crate::redis::commands::CommandTable;
use crate::redis::connection::Connector;
use crate::redis::{Connection, Login, RedisError};

const REMEMBERED_SCRIPTS: usize = 512;

pub struct Cluster {
    pub(super) connector: Arc<Connector>,
    layout: Arc<ArcSwapOption<Layout>>,
    pub(super) layout_changes: watch::Sender<()>,
    surveys: Batcher<Survey>,
    pub(super) own_login: Login,
    pub(super) key_prefix: String,
    /// Bounds a node's silence on a shared link, and how long a command is redirected.
    pub(super) command_timeout: Duration,
    pub(super) commands: OnceCell<Arc<CommandTable>>,
    /// Clients' scripts by their SHA, for nodes that have not seen them.
    pub(super) scripts: quick_cache::sync::Cache<Vec<u8>, Bytes>,
}

impl Cluster {
    pub fn new(
        connector: Arc<Connector>,
        seeds: &[Address],
        login: Login,
        config: &RedisConfig,
    ) -> Self {
        let layout = Arc::new(ArcSwapOption::empty());
        let layout_changes = watch::Sender::new(());
        let surveys = Batcher::new(Survey {
            connector: connector.clone(),
            login: login.clone(),
            tls: config.url.tls,
            seeds: seeds.to_vec(),
            layout: layout.clone(),
            changes: layout_changes.clone(),
            known_nodes: Default::default(),
        });
        Self {
            connector,
            layout,
            layout_changes,
            surveys,
            own_login: login,
            key_prefix: config.key_prefix.clone(),
            command_timeout: config.command_timeout,
            commands: OnceCell::new(),
            scripts: quick_cache::sync::Cache::new(REMEMBERED_SCRIPTS),
        }
    }

    /// Asks the nodes for the layout. The answer is never older than this call.
    pub async fn survey(&self) -> Result<Arc<Layout>, RedisError> {
        let done = self.surveys.submit((), 1).await;
        done.unwrap_or_else(|_| Err(RedisError::unavailable("shutting down")))
    }

    pub(super) fn survey_soon(&self) {
        tokio::spawn(self.surveys.submit((), 1));
    }

    /// The last known layout.
    pub async fn layout(&self) -> Result<Arc<Layout>, RedisError> {
        match self.layout.load_full() {
            Some(layout) => Ok(layout),
            None => self.survey().await,
        }
    }

    /// Fails at once if the node did not answer the last survey, so that the cache does not wait for
    /// it a second time.
    pub async fn connect(&self, node: &Node, login: &Login) -> Result<Connection, RedisError> {
        if !node.report.is_self_reported {
            return Err(RedisError::unavailable(format!("{} does not answer", node.address)));
        }
        let stream = self.connector.open(&node.address, login).await?;
        Ok(Connection { stream, moved: node.moved.clone() })
    }
}
