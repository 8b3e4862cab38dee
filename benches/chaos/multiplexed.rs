//! One connection to a proxy that many clients share, as in most asynchronous libraries.
//!
//! A client sends while others still wait for replies, so the proxy sees one unbroken stream.

use std::sync::Arc;

use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Mutex, oneshot};
use tokio_util::sync::CancellationToken;

use crate::checker::history::{Operation, Rows};
use crate::clock::Clock;
use crate::connection::{TIMEOUT, dial, encode_pipeline, read_replies};
use crate::node::Node;
use crate::session::Session;

type Reader = BufReader<OwnedReadHalf>;

#[derive(Clone)]
pub struct Multiplexed {
    node: Arc<Node>,
    wire: Arc<Mutex<Option<Wire>>>,
}

struct Wire {
    writer: OwnedWriteHalf,
    /// The reader passes from client to client, in the order in which they sent.
    reader: oneshot::Receiver<Reader>,
    broken: CancellationToken,
}

impl Multiplexed {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, wire: Arc::default() }
    }

    async fn exchange(&self, rows: Rows, pipeline: &mut [Operation], clock: Clock) -> Option<()> {
        let (pass_on, next) = oneshot::channel();
        let mut shared = self.wire.lock().await;
        let wire = shared.as_mut()?;
        let unless_finished = wire.broken.clone().drop_guard();
        let turn = std::mem::replace(&mut wire.reader, next);
        wire.writer.write_all(&encode_pipeline(rows, pipeline)).await.ok()?;
        drop(shared);

        let mut reader = turn.await.ok()?;
        read_replies(&mut reader, pipeline, clock).await?;
        unless_finished.disarm();
        pass_on.send(reader).ok()
    }
}

impl Session for Multiplexed {
    async fn connect(&mut self) -> bool {
        let mut wire = self.wire.lock().await;
        if wire.as_ref().is_none_or(|wire| wire.broken.is_cancelled()) {
            *wire = dial(&self.node).await.map(|stream| {
                let ((read_half, writer), (first, reader)) =
                    (stream.into_split(), oneshot::channel());
                first.send(BufReader::new(read_half)).expect("the receiver is at hand");
                Wire { writer, reader, broken: CancellationToken::new() }
            });
        }
        wire.is_some()
    }

    async fn perform(&mut self, rows: Rows, pipeline: &mut [Operation], clock: Clock) {
        // Whatever gets no reply keeps its unknown outcome.
        let _ = tokio::time::timeout(TIMEOUT, self.exchange(rows, pipeline, clock)).await;
    }
}
