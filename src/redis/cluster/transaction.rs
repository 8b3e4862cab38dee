//! MULTI and WATCH. Commands wait here until EXEC, when their slot is known.

use std::sync::Arc;

use bytes::Bytes;

use super::layout::slot_of;
use super::merge::{self, OK, error};
use super::node_links::NodeLinks;
use super::redirect::{Answer, NodeRequest};
use super::route::{self, Route};
use crate::redis::Link;
use crate::redis::commands::{CommandInfo, CommandTable, Role};
use crate::resp::{Args, Command, Writer};

const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";
const DISCARD: &[u8] = b"*1\r\n$7\r\nDISCARD\r\n";
const UNWATCH: &[u8] = b"*1\r\n$7\r\nUNWATCH\r\n";
pub const CROSS_SLOT: &str = "CROSSSLOT on a Cluster, the plain keys of one transaction must share a \
                          slot; give them one {hash tag}";
const ONE_NODE: &str = "ERR on a Cluster, this command is not allowed inside a transaction";

#[derive(Default)]
pub struct Transaction {
    /// `Some` from MULTI on. The server has bounded its size.
    queue: Option<Vec<Vec<u8>>>,
    aborted: bool,
    slot: Option<usize>,
    /// More than one if the slot moved between two WATCHes.
    watchers: Vec<Arc<Link>>,
}

/// Runs the commands from a MULTI to its EXEC, and returns all their replies.
pub async fn run_whole(nodes: &NodeLinks, table: &CommandTable, commands: &[Command]) -> Bytes {
    let (mut transaction, mut replies) = (Transaction::default(), Vec::new());
    for args in commands.iter().map(Command::args) {
        replies.extend(transaction.run(nodes, table.find(args).map(|info| &**info), args).await);
    }
    replies.into()
}

impl Transaction {
    pub fn takes(&self, role: Role) -> bool {
        self.queue.is_some() || matches!(role, Role::Multi | Role::Watch | Role::Unwatch)
    }

    pub async fn run(
        &mut self,
        nodes: &NodeLinks,
        info: Option<&CommandInfo>,
        args: Args<'_>,
    ) -> Bytes {
        let known = info.filter(|info| info.arity_fits(args.len()));
        match (known.map(|info| (info, info.role)), self.queue.is_some()) {
            (Some((_, Role::Multi)), false) => {
                self.queue = Some(Vec::new());
                OK
            }
            (Some((info, Role::Watch)), false) => self.watch(nodes, info, args).await,
            (Some((_, Role::Unwatch)), false) | (Some((_, Role::Discard)), true) => {
                std::mem::take(self).unwatch();
                OK
            }
            (Some((_, Role::Exec)), true) => std::mem::take(self).exec(nodes).await,
            (_, false) => nodes.run_request(NodeRequest::new(None, &[args.bytes()])).await,
            (_, true) => {
                let refusal = self.refusal(nodes, known, args).await;
                self.aborted |= refusal.is_some();
                self.queue.iter_mut().for_each(|queue| queue.push(args.bytes().to_vec()));
                refusal.unwrap_or(Bytes::from_static(b"+QUEUED\r\n"))
            }
        }
    }

    async fn watch(&mut self, nodes: &NodeLinks, info: &CommandInfo, args: Args<'_>) -> Bytes {
        if !self.admits(&route::keys(info, args)) {
            return error(CROSS_SLOT);
        }
        let (reply, link) = nodes.follow(NodeRequest::new(self.slot, &[args.bytes()]), None).await;
        let is_new = |link: &Arc<Link>| !self.watchers.iter().any(|known| Arc::ptr_eq(known, link));
        self.watchers.extend(link.filter(is_new));
        reply
    }

    /// Whether the keys are all in the transaction's slot, which the first key decides.
    fn admits(&mut self, keys: &[&[u8]]) -> bool {
        let slot = self.slot.or(keys.first().map(|key| slot_of(key)));
        let fits = keys.iter().all(|key| Some(slot_of(key)) == slot);
        self.slot = if fits { slot } else { self.slot };
        fits
    }

    async fn refusal(
        &mut self,
        nodes: &NodeLinks,
        info: Option<&CommandInfo>,
        args: Args<'_>,
    ) -> Option<Bytes> {
        let Some(info) = info else {
            // Redis words the error, and the MULTI keeps the command from running.
            let link = match nodes.link_for(None).await {
                Ok(link) => link,
                Err(cause) => return Some(error(&cause.unsent())),
            };
            let [_, verdict, _] =
                [MULTI, args.bytes(), DISCARD].map(|command| link.send([command]));
            let verdict = verdict.await.ok().filter(|reply| merge::is_error(reply));
            return Some(verdict.unwrap_or_else(|| error(ONE_NODE)));
        };
        // Only the proxy queues an AUTH, and it always queues another that undoes it.
        let is_local = (info.role == Role::Auth || !route::sets_state(info))
            && !matches!(info.role, Role::Subscribe | Role::Unsubscribe | Role::Monitor);
        match Route::of(Some(info), args) {
            Route::Refused(line) => Some(error(line)),
            Route::One(_) | Route::Split(..) if is_local => {
                let mut keys = route::keys(info, args);
                keys.extend(args.get(1).filter(|_| info.name == "spublish"));
                (!self.admits(&keys)).then(|| error(CROSS_SLOT))
            }
            _ => Some(error(ONE_NODE)),
        }
    }

    async fn exec(self, nodes: &NodeLinks) -> Bytes {
        if self.aborted {
            self.unwatch();
            return error("EXECABORT Transaction discarded because of previous errors.");
        }
        let mut commands = vec![MULTI];
        commands.extend(self.queue.iter().flatten().map(Vec::as_slice));
        commands.push(EXEC);
        match &self.watchers[..] {
            [] => return nodes.run_request(NodeRequest::new(self.slot, &commands)).await,
            [watcher] => {
                let sent = nodes.send(&Ok(watcher.clone()), false, &commands);
                if let Answer::Final(reply) = sent.answer().await {
                    return reply;
                }
                nodes.cluster.survey_soon();
            }
            _ => self.unwatch(),
        }
        // A watch does not follow its key to another node, so it has failed.
        let mut nil = Vec::new();
        Writer::new(&mut nil, nodes.login.protocol).nil_array();
        nil.into()
    }

    fn unwatch(&self) {
        self.watchers.iter().for_each(|link| drop(link.send([UNWATCH])));
    }
}
