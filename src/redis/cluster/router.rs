//! Runs one client's commands across the nodes, in order.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::future::join_all;
use indexmap::IndexMap;

use super::merge::{self, Merge, error};
use super::node_links::NodeLinks;
use super::redirect::{Answer, NodeRequest, take_reply};
use super::route::{self, Route};
use super::scan::scan;
use super::state::Cluster;
use crate::redis::commands::{CommandInfo, CommandTable, Role};
use crate::redis::{Link, RedisError};
use crate::resp::{self, Args, Command, Limits, Request, RequestScanner};

/// A write cannot be run again, so all their replies must be kept, however large.
const MAX_WRITES_TOGETHER: usize = 16;
/// Larger scripts are left to the client to send again.
const MAX_REMEMBERED_SCRIPT: usize = 128 * 1024;

/// An encoded command, and the slot of its keys if it has any.
type Addressed<'a> = (Option<usize>, &'a [u8]);

struct RoutedCommand<'a> {
    args: Args<'a>,
    info: Option<&'a CommandInfo>,
    route: Route,
}

impl RoutedCommand<'_> {
    /// Whether it may be sent before the commands ahead of it are answered.
    fn is_plain(&self) -> bool {
        let plain = |info: &CommandInfo| info.role == Role::Plain && !info.blocking;
        matches!(self.route, Route::One(_)) && self.info.is_some_and(plain)
    }

    fn only_key(&self) -> Option<&[u8]> {
        match route::keys(self.info?, self.args)[..] {
            [key] => Some(key),
            _ => None,
        }
    }
}

/// How many of the first steps may be under way at once. Nodes do not wait for each other, and a
/// command that is redirected falls behind, so they must all read, or all be on one key.
fn batch_length(steps: &[RoutedCommand]) -> usize {
    let plain = || steps.iter().take_while(|step| step.is_plain());
    let reads = plain().take_while(|step| step.info.is_some_and(|info| info.read_only)).count();
    let key = steps.first().and_then(RoutedCommand::only_key);
    let on_one_key = plain().take_while(|step| key.is_some() && step.only_key() == key).count();
    reads.max(on_one_key.min(MAX_WRITES_TOGETHER)).max(1)
}

impl NodeLinks {
    /// Appends about `enough` bytes of replies at most, and returns how many commands it answered:
    /// at least one. Of the others, only reads may have been sent.
    pub async fn run(
        &self,
        table: &CommandTable,
        commands: &[Command],
        out: &mut Vec<u8>,
        enough: usize,
    ) -> usize {
        let mut steps = Vec::with_capacity(commands.len());
        for args in commands.iter().map(Command::args) {
            let info = table.find(args).map(|info| &**info);
            steps.push(RoutedCommand { args, info, route: Route::of(info, args) });
        }
        let (mut answered, full) = (0, out.len().saturating_add(enough.max(1)));
        while answered < steps.len() && out.len() < full {
            let rest = &steps[answered..];
            let batch = &rest[..batch_length(rest)];
            if let [step] = batch {
                let reply = self.run_alone(step).await.unwrap_or_else(|e| error(&e.unsent()));
                let name = step.info.map_or("", |info| &info.name);
                out.extend_from_slice(&merge::hide_cluster_mode(name, reply));
                answered += 1;
                continue;
            }
            let only_reads = batch.iter().all(|step| step.info.is_some_and(|info| info.read_only));
            let mut commands = Vec::with_capacity(batch.len());
            for step in batch {
                let slot = if let Route::One(slot) = step.route { slot } else { None };
                commands.push((slot, step.args.bytes()));
            }
            let replies = match only_reads {
                true => self.read_together(&commands, full - out.len()).await,
                false => self.run_together(&commands).await,
            };
            replies.iter().for_each(|reply| out.extend_from_slice(reply));
            answered += replies.len();
            if replies.len() < batch.len() {
                break;
            }
        }
        answered
    }

    /// One link for each slot, chosen once: with a new layout half way, a command could reach the
    /// slot's new owner before an earlier one.
    async fn links_for(&self, commands: &[Addressed<'_>]) -> Vec<Result<Arc<Link>, RedisError>> {
        let (mut links, mut by_slot) = (Vec::with_capacity(commands.len()), HashMap::new());
        for &(slot, _) in commands {
            links.push(match by_slot.entry(slot) {
                Entry::Occupied(known) => Result::clone(known.get()),
                Entry::Vacant(place) => place.insert(self.link_for(slot).await).clone(),
            });
        }
        links
    }

    async fn run_together(&self, commands: &[Addressed<'_>]) -> Vec<Bytes> {
        let links = self.links_for(commands).await;
        let mut sent = Vec::with_capacity(commands.len());
        for (link, &(_, command)) in links.iter().zip(commands) {
            sent.push(self.send(link, false, &[command]));
        }
        let mut replies = Vec::with_capacity(commands.len());
        for (sent, &(slot, command)) in sent.into_iter().zip(commands) {
            replies.push(match sent.answer().await {
                Answer::Final(reply) => reply,
                Answer::Redirected(redirect, _) => {
                    self.follow(NodeRequest::new(slot, &[command]), Some(redirect)).await.0
                }
            });
        }
        replies
    }

    /// Returns the replies to the first reads, at least one and about `enough` bytes at most.
    async fn read_together(&self, reads: &[Addressed<'_>], enough: usize) -> Vec<Bytes> {
        let links = self.links_for(reads).await;
        let mut by_node = IndexMap::<_, (&Link, Vec<&[u8]>)>::new();
        let node_of = |link: &Arc<Link>| Arc::as_ptr(link).addr();
        for (link, &(_, read)) in links.iter().zip(reads) {
            if let Ok(link) = link {
                by_node.entry(node_of(link)).or_insert((link, Vec::new())).1.push(read);
            }
        }
        let share = enough / by_node.len().max(1);
        let mut asking = Vec::with_capacity(by_node.len());
        for (link, reads) in by_node.values() {
            let first = link.send_in_parts(reads.iter().copied(), share);
            asking.push(async { first.await.map(|part| part.replies) });
        }
        let mut answers = join_all(asking).await;

        let (mut replies, mut moved, mut size) = (Vec::with_capacity(reads.len()), Vec::new(), 0);
        for (link, &(slot, read)) in links.iter().zip(reads) {
            let position = link.as_ref().map(|link| by_node.get_index_of(&node_of(link)));
            let answer = match position.map(|at| at.map(|at| &mut answers[at])) {
                Ok(Some(Ok(kept))) if !kept.is_empty() => Answer::of(take_reply(kept)),
                Ok(Some(Err(cause))) => Answer::Final(error(&cause.lost())),
                Err(cause) => Answer::Final(error(&cause.unsent())),
                Ok(_) => break,
            };
            let read = [read];
            let request = NodeRequest::new(slot, &read);
            let reply = match answer {
                // An earlier read of this slot was redirected, and so ran after this one. Reading
                // again keeps them in order.
                Answer::Final(_) if moved.contains(&slot) => self.run_request(request).await,
                Answer::Final(reply) => reply,
                Answer::Redirected(redirect, _) => {
                    moved.push(slot);
                    self.follow(request, Some(redirect)).await.0
                }
            };
            size += reply.len();
            replies.push(reply);
            if size >= enough {
                break;
            }
        }
        replies
    }

    async fn run_alone(&self, step: &RoutedCommand<'_>) -> Result<Bytes, RedisError> {
        let RoutedCommand { args, info, route } = step;
        let name = info.filter(|info| info.arity_fits(args.len())).map_or("", |info| &info.name);
        self.remember_script(name, *args);
        Ok(match route {
            Route::One(slot) if name.starts_with("eval") || name.starts_with("fcall") => {
                self.run_script(*slot, name, *args).await
            }
            Route::One(slot) => self.run_request(NodeRequest::new(*slot, &[args.bytes()])).await,
            Route::Split(parts, merge) => {
                let mut commands = Vec::with_capacity(parts.len());
                parts
                    .iter()
                    .for_each(|(slot, part)| commands.push((Some(*slot), part.args().bytes())));
                let replies = self.run_together(&commands).await;
                let writes = info.is_some_and(|info| info.writes);
                merge::half_done(&replies)
                    .filter(|_| writes)
                    .unwrap_or_else(|| merge.apply(&replies))
            }
            Route::Everywhere(merge) => {
                self.everywhere(*args, merge, name.starts_with("wait")).await?
            }
            Route::Scan => scan(self, *args).await?,
            Route::Refused(line) => error(line),
        })
    }

    async fn run_script(&self, slot: Option<usize>, name: &str, args: Args<'_>) -> Bytes {
        // An empty body does nothing, and no SHA or function has the empty name.
        let count = resp::parse_integer(&args[2]).and_then(|n| usize::try_from(n).ok());
        let keys = args.iter().skip(2).take(count.unwrap_or(0).saturating_add(1));
        let probe = resp::command(&[&args[0], b""].into_iter().chain(keys).collect::<Vec<_>>());
        let probe = Some(&probe[..]);
        let reply = self.run_request(NodeRequest { slot, commands: &[args.bytes()], probe }).await;
        let is_unknown = reply.starts_with(b"-NOSCRIPT No matching script");
        match is_unknown.then(|| self.as_eval(name, args)).flatten() {
            Some(eval) => self.run_request(NodeRequest { slot, commands: &[&eval], probe }).await,
            None => reply,
        }
    }

    async fn everywhere(
        &self,
        args: Args<'_>,
        merge: &Merge,
        waits: bool,
    ) -> Result<Bytes, RedisError> {
        let layout = self.cluster.layout().await?;
        let nodes = if waits { layout.shards() } else { &layout.primaries };
        let mut links = Vec::new();
        for node in nodes {
            links.push(self.link(node).await?);
        }
        let mut sent = Vec::new();
        for (node, link) in nodes.iter().zip(links) {
            if waits {
                // WAIT covers its own connection's writes, and the client's may have gone over
                // another. A write here moves this connection's mark past them.
                let key = format!("{}{{{}}}wait", self.cluster.key_prefix, node.tag);
                let write = [resp::command(&["SET", &key, ""]), resp::command(&["DEL", &key])];
                drop(link.send(write.iter().map(Vec::as_slice)));
            }
            sent.push(self.send(&Ok(link), false, &[args.bytes()]));
        }
        let mut replies = Vec::new();
        for sent in sent {
            replies.push(match sent.answer().await {
                Answer::Final(reply) => reply,
                Answer::Redirected(..) => error("ERR Redis: a node is no longer a primary"),
            });
        }
        Ok(merge.apply(&replies))
    }

    /// Keeps the script so that EVALSHA works on any node afterwards, as it would on one server.
    fn remember_script(&self, command: &str, args: Args) {
        let body = match command {
            "eval" | "eval_ro" => &args[1],
            "script|load" => &args[2],
            "script|flush" => return self.cluster.scripts.clear(),
            _ => return,
        };
        let sha = sha1_smol::Sha1::from(body).digest().to_string().into_bytes();
        if body.len() <= MAX_REMEMBERED_SCRIPT && self.cluster.scripts.get(&sha).is_none() {
            self.cluster.scripts.insert(sha, Bytes::copy_from_slice(body));
        }
    }

    /// The EVAL that does what an EVALSHA would, if the script has been seen.
    fn as_eval(&self, command: &str, args: Args) -> Option<Vec<u8>> {
        let eval = format!("eval{}", command.strip_prefix("evalsha")?);
        let body = self.cluster.scripts.get(&args[1].to_ascii_lowercase())?;
        let words = [eval.as_bytes(), &body].into_iter().chain(args.iter().skip(2));
        Some(resp::command(&words.collect::<Vec<_>>()))
    }
}

/// Says where commands have their keys. A newer command finds its node by being redirected.
pub async fn command_table(cluster: &Arc<Cluster>) -> Result<Arc<CommandTable>, RedisError> {
    let read = async || {
        let nodes = NodeLinks::new(cluster.clone(), cluster.own_login.clone(), None);
        let reply = nodes.link_for(None).await?.call(&["COMMAND"]).await?;
        Ok(Arc::new(CommandTable::parse(&reply)))
    };
    cluster.commands.get_or_try_init(read).await.cloned()
}

/// Takes the whole commands out of `input`, which the server has checked already.
pub fn take_commands(input: &mut BytesMut, scanner: &mut RequestScanner) -> Vec<Command> {
    let limits = Limits { max_bulk: usize::MAX, authenticated: true };
    let (mut commands, mut spans) = (Vec::new(), Vec::new());
    while let Ok(Some(Request::Array { len, .. })) = scanner.scan(input, limits, &mut spans) {
        commands.push(Args::new(&input[..len], &spans).to_command());
        input.advance(len);
        spans.clear();
    }
    commands
}
