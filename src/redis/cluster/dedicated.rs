//! A connection in memory that answers as one plain server would, for what a client cannot share:
//! its session, transactions, scripts, blocking commands and subscriptions.

use std::pin::pin;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::layout::Layout;
use super::merge::{self, error};
use super::node_links::{ClientState, NodeLinks};
use super::route::sets_state;
use super::router::{command_table, take_commands};
use super::state::Cluster;
use super::subscriptions::{MustDisconnect, Subscriptions};
use super::transaction::Transaction;
use crate::net::Stream;
use crate::redis::commands::{CommandInfo, CommandTable, Role};
use crate::redis::{Connection, Link, Login, RedisError};
use crate::resp::{Args, Command, Frame, Protocol, RequestScanner, Writer};

const PIPE_SIZE: usize = 64 * 1024;
/// These two bound the replies that are held at once.
const MAX_RUN: usize = 64;
const MAX_RUN_BYTES: usize = 4 * 1024 * 1024;
/// A tracking client that falls this many invalidations behind is disconnected.
const MAX_PUSHES: usize = 256 * 1024;
/// What Redis tells a tracking client after a flush.
const INVALIDATE_ALL: &[u8] = b">2\r\n$10\r\ninvalidate\r\n_\r\n";

struct DedicatedConnection {
    pipe: DuplexStream,
    table: Arc<CommandTable>,
    session: Session,
    subscriptions: Subscriptions,
    pushes: mpsc::Receiver<Frame>,
    /// The last layout that this connection has taken account of.
    layout: Arc<Layout>,
    layout_changes: watch::Receiver<()>,
}

struct Session {
    nodes: NodeLinks,
    transaction: Transaction,
    is_tracking: bool,
    /// How many commands are sent at once. It shrinks when their replies are large.
    window: usize,
}

pub async fn dedicated_connection(
    cluster: &Arc<Cluster>,
    login: &Login,
) -> Result<Connection, RedisError> {
    let layout_changes = cluster.layout_changes.subscribe();
    let (table, layout) = (command_table(cluster).await?, cluster.layout().await?);
    let (sender, pushes) = mpsc::channel(MAX_PUSHES);
    let closed = CancellationToken::new();
    let session = Session::new(cluster.clone(), login.clone(), sender, closed.clone());
    session.nodes.any(&layout).await?;
    let (near, pipe) = tokio::io::duplex(PIPE_SIZE);
    let connection = DedicatedConnection {
        pipe,
        table,
        session,
        subscriptions: Subscriptions::default(),
        pushes,
        layout,
        layout_changes,
    };
    tokio::spawn(closed.clone().run_until_cancelled_owned(connection.run()));
    let stream = Stream::Memory(near, closed.drop_guard());
    Ok(Connection { stream, moved: CancellationToken::new() })
}

impl DedicatedConnection {
    async fn run(mut self) -> Result<(), MustDisconnect> {
        let (mut input, mut scanner) = (BytesMut::new(), RequestScanner::default());
        loop {
            input.reserve(1024);
            let mut out = Vec::new();
            tokio::select! {
                () = self.session.nodes.lost() => return Err(MustDisconnect),
                read = self.pipe.read_buf(&mut input) => {
                    read.ok().filter(|&read| read > 0).ok_or(MustDisconnect)?;
                }
                frame = self.subscriptions.next() => out.extend_from_slice(&frame?),
                Some(push) = self.pushes.recv() => write_push(&push, self.session.nodes.login.protocol, &mut out),
                Ok(()) = self.layout_changes.changed() => self.follow_layout(&mut out).await?,
            }
            self.write(out).await?;
            let commands = take_commands(&mut input, &mut scanner);
            let mut rest = &commands[..];
            while !rest.is_empty() {
                let mut out = Vec::new();
                rest = &rest[self.run_next(rest, &mut out).await?..];
                self.write(out).await?;
            }
        }
    }

    /// A node tracks keys and sends notifications only for the slots that it has.
    async fn follow_layout(&mut self, out: &mut Vec<u8>) -> Result<(), MustDisconnect> {
        let now = self.session.nodes.cluster.layout().await.map_err(|_| MustDisconnect)?;
        let before = std::mem::replace(&mut self.layout, now);
        let needs_every_primary =
            self.session.is_tracking || !self.subscriptions.keyspace.is_empty();
        if needs_every_primary && !before.has_same_primaries(&self.layout) {
            return Err(MustDisconnect);
        }
        if self.session.is_tracking && self.session.nodes.login.protocol == Protocol::Resp3 {
            out.extend_from_slice(INVALIDATE_ALL);
        }
        Ok(())
    }

    /// Pushes go after the replies in `out`. An invalidation that came first would leave the client
    /// caching the value in one of those replies.
    async fn write(&mut self, mut out: Vec<u8>) -> Result<(), MustDisconnect> {
        while let Ok(push) = self.pushes.try_recv() {
            write_push(&push, self.session.nodes.login.protocol, &mut out);
        }
        self.pipe.write_all(&out).await.map_err(|_| MustDisconnect)
    }

    /// Returns how many of the commands it ran.
    async fn run_next(
        &mut self,
        commands: &[Command],
        out: &mut Vec<u8>,
    ) -> Result<usize, MustDisconnect> {
        let Self { pipe, table, session, subscriptions, .. } = self;
        let args = commands[0].args();
        let info = table.find(args).map(|info| &**info).filter(|info| info.arity_fits(args.len()));
        let role = info.map_or(Role::Plain, |info| info.role);
        let subscribed =
            subscriptions.subscribed().filter(|_| session.nodes.login.protocol == Protocol::Resp2);
        match (info, role) {
            (_, Role::Reset) => {
                (*subscriptions, *session) = (Subscriptions::default(), session.reset());
                out.extend_from_slice(b"+RESET\r\n");
            }
            (Some(info), Role::Subscribe | Role::Unsubscribe | Role::Monitor)
                if !session.transaction.takes(role) =>
            {
                subscriptions.run(&session.nodes, info, args, out).await?;
            }
            _ if let Some(node) = subscribed => subscriptions.pass(&node, args.bytes()).await?,
            _ => {
                if info.is_some_and(sets_state) && subscriptions.is_idle() {
                    *subscriptions = Subscriptions::default();
                }
                // Messages keep coming while a command blocks.
                let mut running = pin!(session.run(table, commands, out));
                loop {
                    tokio::select! {
                        biased;
                        ran = &mut running => return ran,
                        frame = subscriptions.next() => pipe.write_all(&frame?).await.map_err(|_| MustDisconnect)?,
                    }
                }
            }
        }
        Ok(1)
    }
}

impl Session {
    fn new(
        cluster: Arc<Cluster>,
        login: Login,
        pushes: mpsc::Sender<Frame>,
        overflowed: CancellationToken,
    ) -> Self {
        let client = ClientState { setup: Default::default(), caching: None, pushes, overflowed };
        Self {
            nodes: NodeLinks::new(cluster, login, Some(client)),
            transaction: Transaction::default(),
            is_tracking: false,
            window: MAX_RUN,
        }
    }

    fn reset(&mut self) -> Self {
        let client = self.nodes.client.take().map(|client| ClientState {
            setup: Default::default(),
            caching: None,
            ..client
        });
        let nodes = NodeLinks::new(self.nodes.cluster.clone(), Login::default(), client);
        Self { nodes, transaction: Transaction::default(), is_tracking: false, window: MAX_RUN }
    }

    /// Returns how many of the commands it ran.
    async fn run(
        &mut self,
        table: &CommandTable,
        commands: &[Command],
        out: &mut Vec<u8>,
    ) -> Result<usize, MustDisconnect> {
        let args = commands[0].args();
        let info = table.find(args).map(|info| &**info);
        let role = info.map_or(Role::Plain, |info| info.role);
        let (mut ran, mut caching) = (1, None);
        if self.transaction.takes(role) {
            out.extend(self.transaction.run(&self.nodes, info, args).await);
            if self.transaction.takes(Role::Plain) {
                return Ok(1);
            }
        } else if let Some(info) = info.filter(|info| sets_state(info)) {
            out.extend(self.set_state(info, args).await?);
        } else {
            let is_plain = |command: &&Command| {
                let info = table.find(command.args());
                info.is_some_and(|info| info.role == Role::Plain && !info.blocking)
            };
            if self.nodes.client.as_ref().is_some_and(|client| client.caching.is_none()) {
                ran = commands.iter().take(self.window).take_while(is_plain).count().max(1);
            }
            let offered = ran;
            ran = self.nodes.run(table, &commands[..offered], out, MAX_RUN_BYTES).await;
            let is_full = ran < offered || out.len() >= MAX_RUN_BYTES;
            self.window = if is_full { ran } else { self.window.max(2 * ran).min(MAX_RUN) };
            if role == Role::ClientCaching && !merge::is_error(out) {
                caching = Some(args.bytes().to_vec());
            }
        }
        self.nodes.client.iter_mut().for_each(|client| client.caching = caching.take());
        Ok(ran)
    }

    /// Runs a command such as AUTH on one node. If that accepts it, it is repeated on the client's
    /// other nodes, and on each that is connected later.
    async fn set_state(
        &mut self,
        info: &CommandInfo,
        args: Args<'_>,
    ) -> Result<Bytes, MustDisconnect> {
        let tracks = info.role == Role::ClientTracking;
        if tracks && (3..args.len()).any(|at| args.is(at, "redirect") && !args.is(at - 1, "prefix"))
        {
            return Ok(error("ERR on a Cluster, tracking cannot REDIRECT; use RESP3"));
        }
        let first = match self.first_link(tracks).await {
            Ok(link) => link,
            Err(cause) => return Ok(error(&cause.unsent())),
        };
        let reply = first.send([args.bytes()]).await.map_err(|_| MustDisconnect)?;
        if merge::is_error(&reply) {
            return Ok(reply);
        }
        for link in self.nodes.links().into_iter().filter(|link| !Arc::ptr_eq(link, &first)) {
            let followed =
                link.send([args.bytes()]).await.is_ok_and(|reply| !merge::is_error(&reply));
            followed.then_some(()).ok_or(MustDisconnect)?;
        }
        if tracks {
            self.is_tracking = args.is(2, "on");
        }
        if matches!(info.role, Role::Auth | Role::Hello) {
            self.nodes.login = self.nodes.login.after(info.role, args);
        } else if let Some(ClientState { setup, .. }) = &mut self.nodes.client {
            setup.insert((info.name.clone(), args.is(2, "lib-ver")), args.bytes().to_vec());
        }
        Ok(merge::hide_cluster_mode(&info.name, reply))
    }

    /// With `all`, connects to every primary first: CLIENT TRACKING with BCAST covers keys that the
    /// client never reads.
    async fn first_link(&self, all: bool) -> Result<Arc<Link>, RedisError> {
        for node in self.nodes.cluster.layout().await?.primaries.iter().filter(|_| all) {
            self.nodes.link(node).await?;
        }
        self.nodes.link_for(None).await
    }
}

fn write_push(push: &Frame, protocol: Protocol, out: &mut Vec<u8>) {
    fn write(frame: &Frame, kind: u8, out: &mut Writer) {
        match frame {
            Frame::Array(items) => {
                out.header(kind, items.len());
                items.iter().for_each(|item| write(item, b'*', out));
            }
            Frame::String(bytes) => out.bulk(bytes),
            Frame::Integer(number) => out.integer(*number),
            Frame::Nil | Frame::Error(_) => out.nil(),
        }
    }
    let kind = if protocol == Protocol::Resp3 { b'>' } else { b'*' };
    write(push, kind, &mut Writer::new(out, protocol));
}
