//! A link that clients can share, which sends each command to the node that has its keys.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::node_links::NodeLinks;
use super::router::{command_table, take_commands};
use super::state::Cluster;
use super::transaction;
use crate::redis::commands::CommandTable;
use crate::redis::{Link, Login, Part, RedisError};
use crate::resp::{Command, RequestScanner};

/// Each request goes to its nodes by itself, so a slow node holds up only
/// those that need it.
pub async fn routed_link(cluster: &Arc<Cluster>, login: &Login) -> Result<Link, RedisError> {
    let nodes = Arc::new(NodeLinks::new(cluster.clone(), login.clone(), None));
    let table = command_table(cluster).await?;
    nodes.link_for(None).await?;
    Ok(Link::routed(Box::new(move |mut bytes, part_size| {
        let commands = take_commands(&mut bytes, &mut RequestScanner::default());
        let (nodes, table) = (nodes.clone(), table.clone());
        if commands.first().is_some_and(|first| first.args().is(0, "multi")) {
            return Box::pin(async move {
                let replies = transaction::run_whole(&nodes, &table, &commands).await;
                Part { replies, count: commands.len(), rest: None }
            });
        }
        Pipeline { nodes, table, commands, part_size }.run(usize::MAX)
    })))
}

/// The commands of one request that have yet to be answered.
struct Pipeline {
    nodes: Arc<NodeLinks>,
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
            let count = self.nodes.run(&self.table, commands, &mut replies, self.part_size).await;
            self.commands.drain(..count);
            let is_done = self.commands.is_empty();
            let rest = (!is_done).then(|| self.run(2 * count).map(Ok).boxed());
            Part { replies: replies.into(), count, rest }
        })
    }
}
