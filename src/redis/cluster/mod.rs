//! Redis Cluster, made to look like one server.

mod feeds;
mod gateway;
mod keyspace;
mod layout;
mod merge;
mod pool;
mod redirect;
mod report;
mod route;
mod router;
mod scan;
mod survey;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bytes::{Buf, Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{OnceCell, watch};

pub use self::gateway::dedicated_connection;
pub use self::layout::{Layout, Node, slot_of};
pub use self::merge::Merge;
use self::pool::Pool;
pub use self::route::Route;
use self::survey::Survey;
pub use self::transaction::CROSS_SLOT;
use super::commands::CommandTable;
use super::connection::Connector;
use super::{Connection, Link, Login, Part, RedisError};
use crate::batch::Batcher;
use crate::config::RedisConfig;
use crate::net::Address;
use crate::resp::{Args, Command, Limits, Request, RequestScanner};

const REMEMBERED_SCRIPTS: usize = 512;

pub struct Cluster {
    connector: Arc<Connector>,
    layout: Arc<ArcSwapOption<Layout>>,
    layout_changes: watch::Sender<()>,
    surveys: Batcher<Survey>,
    own_login: Login,
    key_prefix: String,
    /// Bounds a node's silence on a shared link, and how long a command is redirected.
    command_timeout: Duration,
    commands: OnceCell<Arc<CommandTable>>,
    /// Clients' scripts by their SHA, for nodes that have not seen them.
    scripts: quick_cache::sync::Cache<Vec<u8>, Bytes>,
}

impl Cluster {
    pub(super) fn new(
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
            memory: Default::default(),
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

    /// The layout as the nodes describe it after this call.
    pub async fn survey(&self) -> Result<Arc<Layout>, RedisError> {
        let done = self.surveys.submit((), 1).await;
        done.unwrap_or_else(|_| Err(RedisError::unavailable("shutting down")))
    }

    fn survey_soon(&self) {
        tokio::spawn(self.surveys.submit((), 1));
    }

    /// The last known layout.
    pub async fn layout(&self) -> Result<Arc<Layout>, RedisError> {
        match self.layout.load_full() {
            Some(layout) => Ok(layout),
            None => self.survey().await,
        }
    }

    /// For the cache, which must not wait a second time for a node that the survey found silent.
    pub async fn connect(&self, node: &Node, login: &Login) -> Result<Connection, RedisError> {
        if !node.report.first_hand {
            return Err(RedisError::unavailable(format!("{} does not answer", node.address)));
        }
        let stream = self.connector.open(&node.address, login).await?;
        Ok(Connection { stream, moved: node.moved.clone() })
    }

    /// A link for clients to share. Each request takes its own way, so a slow node holds up only
    /// those that need it.
    pub async fn routed_link(self: &Arc<Self>, login: &Login) -> Result<Link, RedisError> {
        let pool = Arc::new(Pool::new(self.clone(), login.clone(), None));
        let table = self.commands().await?;
        pool.link_for(None).await?;
        Ok(Link::routed(Box::new(move |mut bytes, part_size| {
            let commands = take_commands(&mut bytes, &mut RequestScanner::default());
            let (pool, table) = (pool.clone(), table.clone());
            if commands.first().is_some_and(|first| first.args().is(0, "multi")) {
                return Box::pin(async move {
                    let replies = transaction::run_whole(&pool, &table, &commands).await;
                    Part { replies, count: commands.len(), rest: None }
                });
            }
            Pipeline { pool, table, commands, part_size }.run(usize::MAX)
        })))
    }

    /// Says where commands have their keys. A newer command finds its node by being redirected.
    async fn commands(self: &Arc<Self>) -> Result<Arc<CommandTable>, RedisError> {
        let read = async || {
            let pool = Pool::new(self.clone(), self.own_login.clone(), None);
            let reply = pool.link_for(None).await?.call(&["COMMAND"]).await?;
            Ok(Arc::new(CommandTable::parse(&reply)))
        };
        self.commands.get_or_try_init(read).await.cloned()
    }
}

/// The commands of one request that have yet to be answered.
struct Pipeline {
    pool: Arc<Pool>,
    table: Arc<CommandTable>,
    commands: Vec<Command>,
    part_size: usize,
}

impl Pipeline {
    /// Runs at most `limit` commands now, and the rest when their part is asked for.
    fn run(mut self, limit: usize) -> BoxFuture<'static, Part> {
        Box::pin(async move {
            let (commands, mut replies) =
                (&self.commands[..limit.min(self.commands.len())], vec![]);
            let count = self.pool.run(&self.table, commands, &mut replies, self.part_size).await;
            self.commands.drain(..count);
            let is_done = self.commands.is_empty();
            let rest = (!is_done).then(|| self.run(2 * count).map(Ok).boxed());
            Part { replies: replies.into(), count, rest }
        })
    }
}

/// Takes the whole commands out of `input`, which the server has checked already.
fn take_commands(input: &mut BytesMut, scanner: &mut RequestScanner) -> Vec<Command> {
    let limits = Limits { max_bulk: usize::MAX, authenticated: true };
    let (mut commands, mut spans) = (Vec::new(), Vec::new());
    while let Ok(Some(Request::Array { len, .. })) = scanner.scan(input, limits, &mut spans) {
        commands.push(Args::new(&input[..len], &spans).to_command());
        input.advance(len);
        spans.clear();
    }
    commands
}
