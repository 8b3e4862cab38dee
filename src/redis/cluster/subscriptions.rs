//! One client's subscriptions and MONITOR, for which nodes send messages that nobody asked for.

use std::collections::HashMap;

use bytes::{Bytes, BytesMut};
use indexmap::IndexMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::keyspace::{self, KeyspaceLinks};
use super::layout::{Layout, Node, slot_of};
use super::merge::{self, error};
use super::node_links::NodeLinks;
use super::redirect::Redirect;
use crate::config::Address;
use crate::net::Stream;
use crate::redis::commands::CommandInfo;
use crate::redis::{Connection, RedisError};
use crate::resp::{self, Args, Frame, ReplyScanner, elements};

/// Past this many frames, messages are left with Redis, whose limits on slow readers then apply.
const QUEUED_FRAMES: usize = 16;

/// The client may have missed messages or lost state. Closing its connection is the only way to
/// tell it.
pub struct MustDisconnect;

pub struct Subscriptions {
    writers: HashMap<Address, WriteHalf<Stream>>,
    readers: JoinSet<()>,
    /// `None` is the end of a connection.
    sender: mpsc::Sender<Option<Bytes>>,
    frames: mpsc::Receiver<Option<Bytes>>,
    /// The node that has the client's channels and patterns, and how many of those there are.
    home: Option<Address>,
    count: i64,
    shard_channels: IndexMap<Vec<u8>, Address>,
    monitoring: bool,
    pub keyspace: KeyspaceLinks,
}

impl Default for Subscriptions {
    fn default() -> Self {
        let (sender, frames) = mpsc::channel(QUEUED_FRAMES);
        let (writers, readers, shard_channels) = Default::default();
        Self {
            writers,
            readers,
            sender,
            frames,
            home: None,
            count: 0,
            shard_channels,
            monitoring: false,
            keyspace: KeyspaceLinks::default(),
        }
    }
}

impl Subscriptions {
    /// A node on which the client has a subscription. In RESP2 its other commands go there too,
    /// so that Redis answers them as it does for a subscriber.
    pub fn subscribed(&self) -> Option<Address> {
        self.home
            .as_ref()
            .filter(|_| self.count > 0)
            .or(self.shard_channels.values().next())
            .cloned()
    }

    pub fn is_idle(&self) -> bool {
        self.subscribed().is_none() && !self.monitoring
    }

    /// The next frame for the client. Safe to cancel.
    pub async fn next(&mut self) -> Result<Bytes, MustDisconnect> {
        let frame = tokio::select! {
            frame = self.frames.recv() => frame.flatten().ok_or(MustDisconnect)?,
            () = self.keyspace.lost() => return Err(MustDisconnect),
        };
        match confirmation(&frame) {
            // Redis ends a subscription whose slot has moved.
            Some((kind, _)) if kind == "sunsubscribe" => return Err(MustDisconnect),
            Some((_, count)) => self.count = count,
            None => {}
        }
        Ok(frame)
    }

    /// Sends a command whose replies come through `next`. The caller sends nothing more until they
    /// have come.
    pub async fn pass(&mut self, to: &Address, command: &[u8]) -> Result<(), MustDisconnect> {
        let writer = self.writers.get_mut(to).ok_or(MustDisconnect)?;
        let write = async { writer.write_all(command).await.and(writer.flush().await) };
        write.await.map_err(|_| MustDisconnect)
    }

    /// Runs a command that starts or ends subscriptions, or MONITOR.
    pub async fn run(
        &mut self,
        nodes: &NodeLinks,
        info: &CommandInfo,
        args: Args<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), MustDisconnect> {
        let outcome = match info.name.as_str() {
            "monitor" => self.monitor(nodes, args, out).await,
            "ssubscribe" | "sunsubscribe" => self.run_sharded(nodes, &info.name, args, out).await,
            _ => match self.open_home(nodes).await {
                Ok(home) => Ok(self.run_at_home(nodes, &home, &info.name, args, out).await),
                Err(cause) => Err(cause),
            },
        };
        outcome.unwrap_or_else(|cause| {
            out.extend_from_slice(&error(&cause.unsent()));
            Ok(())
        })
    }

    /// Runs a SUBSCRIBE or its like, and repeats on the other primaries what concerns them.
    async fn run_at_home(
        &mut self,
        nodes: &NodeLinks,
        home: &Address,
        name: &str,
        args: Args<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), MustDisconnect> {
        let everywhere = keyspace::names_in(name, args);
        if name.ends_with("unsubscribe") {
            // The others go first, so that no notification follows the confirmation.
            if !everywhere.is_empty() || args.len() == 1 {
                self.keyspace.send(name, &everywhere).await.map_err(|_| MustDisconnect)?;
            }
            return self.pass(home, args.bytes()).await;
        }
        self.pass(home, args.bytes()).await?;
        if everywhere.is_empty() {
            return Ok(());
        }
        // The client gets its confirmations only once every primary has the subscription.
        let mut unconfirmed = args.len() - 1;
        while unconfirmed > 0 {
            let frame = self.next().await?;
            out.extend_from_slice(&frame);
            if merge::is_error(&frame) {
                return Ok(());
            }
            unconfirmed -= usize::from(confirmation(&frame).is_some());
        }
        self.keyspace.open(nodes, home).await.map_err(|_| MustDisconnect)?;
        self.keyspace.send(name, &everywhere).await.map_err(|_| MustDisconnect)
    }

    /// Any node would deliver every message. But PUBLISH counts only its own node's subscribers, so
    /// all clients use the same one.
    async fn open_home(&mut self, nodes: &NodeLinks) -> Result<Address, RedisError> {
        if let Some(home) = &self.home {
            return Ok(home.clone());
        }
        let layout = nodes.cluster.layout().await?;
        let home = self.open(nodes, nodes.any(&layout).await?.0).await?;
        Ok(self.home.insert(home).clone())
    }

    async fn monitor(
        &mut self,
        nodes: &NodeLinks,
        args: Args<'_>,
        out: &mut Vec<u8>,
    ) -> Result<Result<(), MustDisconnect>, RedisError> {
        let layout = nodes.cluster.layout().await?;
        for node in layout.primaries.iter().filter(|_| !self.monitoring).collect::<Vec<_>>() {
            self.listen(nodes.connect(node, Some(args.bytes())).await?);
        }
        self.monitoring = true;
        out.extend_from_slice(&merge::OK);
        Ok(Ok(()))
    }

    /// One channel at a time, since each may be on another node.
    async fn run_sharded(
        &mut self,
        nodes: &NodeLinks,
        name: &str,
        args: Args<'_>,
        out: &mut Vec<u8>,
    ) -> Result<Result<(), MustDisconnect>, RedisError> {
        let mut channels: Vec<_> = args.iter().skip(1).map(<[u8]>::to_vec).collect();
        if channels.is_empty() {
            channels.extend(self.shard_channels.keys().cloned());
        }
        if channels.is_empty() {
            let home = self.open_home(nodes).await?;
            return Ok(self.confirm(&home, args.bytes(), out).await.map(|frame| out.extend(frame)));
        }
        let layout = nodes.cluster.survey().await?;
        for channel in channels {
            let at = match self.shard_channels.get(&channel) {
                Some(known) => known.clone(),
                None => self.open(nodes, owner(&layout, &channel)).await?,
            };
            let command = resp::command(&[name.as_bytes(), &channel]);
            let Ok(frame) = self.confirm(&at, &command, out).await else {
                return Ok(Err(MustDisconnect));
            };
            let Some(&[.., count]) = elements(&frame).as_deref() else {
                let moved = || error("ERR Redis: the channel's slot is moving; try again");
                out.extend(Redirect::parse(&frame).map_or(frame, |_| moved()));
                break;
            };
            match name {
                "ssubscribe" => self.shard_channels.insert(channel, at),
                _ => self.shard_channels.shift_remove(&channel),
            };
            out.extend_from_slice(&frame[..frame.len() - count.len()]);
            out.extend(merge::encode(|out| out.integer(self.shard_channels.len() as i64)));
        }
        Ok(Ok(()))
    }

    /// Sends a command, and relays messages until its confirmation or its error.
    async fn confirm(
        &mut self,
        at: &Address,
        command: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<Bytes, MustDisconnect> {
        self.pass(at, command).await?;
        loop {
            let frame = self.frames.recv().await.flatten().ok_or(MustDisconnect)?;
            if merge::is_error(&frame) || confirmation(&frame).is_some() {
                return Ok(frame);
            }
            out.extend(frame);
        }
    }

    async fn open(&mut self, nodes: &NodeLinks, node: &Node) -> Result<Address, RedisError> {
        if !self.writers.contains_key(&node.address) {
            let writer = self.listen(nodes.connect(node, None).await?);
            self.writers.insert(node.address.clone(), writer);
        }
        Ok(node.address.clone())
    }

    fn listen(&mut self, Connection { stream, moved }: Connection) -> WriteHalf<Stream> {
        let ((reader, writer), sender) = (tokio::io::split(stream), self.sender.clone());
        self.readers.spawn(async move {
            moved.run_until_cancelled(read_frames(reader, &sender)).await;
            let _ = sender.send(None).await;
        });
        writer
    }
}

fn owner<'a>(layout: &'a Layout, channel: &[u8]) -> &'a Node {
    &layout.shards()[layout.owner(slot_of(channel))]
}

async fn read_frames(mut reader: ReadHalf<Stream>, to: &mpsc::Sender<Option<Bytes>>) -> Option<()> {
    let (mut buffer, mut scanner) = (BytesMut::new(), ReplyScanner::default());
    loop {
        while let Some(len) = scanner.scan(&buffer).ok()? {
            to.send(Some(buffer.split_to(len).freeze())).await.ok()?;
        }
        buffer.reserve(4096);
        reader.read_buf(&mut buffer).await.ok().filter(|&read| read > 0)?;
    }
}

/// The command that a frame confirms, and the number of subscriptions after it.
fn confirmation(frame: &Bytes) -> Option<(String, i64)> {
    match Frame::parse(frame).ok()?.items() {
        [kind, _, Frame::Integer(count)] => Some((kind.text()?.to_owned(), *count)),
        _ => None,
    }
}
