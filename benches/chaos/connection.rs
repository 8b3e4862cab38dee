//! A client of one proxy. It reconnects, and never repeats a command.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::checker::history::{Action, Answer, Form, Map, Operation, Outcome, Rows, Step, Value};
use crate::clock::Clock;
use crate::harness::{Reply, encode};
use crate::node::Node;
use crate::session::Session;

pub const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Connection {
    node: Arc<Node>,
    stream: Option<BufReader<TcpStream>>,
}

impl Connection {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, stream: None }
    }

    /// `None` if the proxy is out of reach.
    pub async fn call(&mut self, command: &str) -> Option<Reply> {
        self.pipeline(&[command]).await?.pop()
    }

    pub async fn pipeline(&mut self, commands: &[impl AsRef<str>]) -> Option<Vec<Reply>> {
        self.connect().await.then_some(())?;
        let mut stream = self.stream.take()?;
        let words = |command: &str| encode(&command.split(' ').collect::<Vec<_>>());
        let bytes: Vec<_> = commands.iter().flat_map(|command| words(command.as_ref())).collect();
        stream.write_all(&bytes).await.ok()?;
        let mut replies = Vec::new();
        for _ in 0..commands.len() {
            replies.push(tokio::time::timeout(TIMEOUT, Reply::read(&mut stream)).await.ok()??);
        }
        self.stream = Some(stream);
        Some(replies)
    }
}

/// The text of TL.INFO; empty if the proxy does not answer.
pub async fn info(node: &Arc<Node>) -> String {
    let reply = Connection::new(node.clone()).call("TL.INFO").await;
    reply.filter(|reply| !reply.is_error()).map(|reply| reply.text()).unwrap_or_default()
}

pub async fn dial(node: &Node) -> Option<TcpStream> {
    let stream = TcpStream::connect(node.address()?).await.ok()?;
    stream.set_nodelay(true).ok()?;
    Some(stream)
}

impl Session for Connection {
    async fn connect(&mut self) -> bool {
        if self.stream.is_none() {
            self.stream = dial(&self.node).await.map(BufReader::new);
        }
        self.stream.is_some()
    }

    async fn perform(&mut self, rows: Rows, pipeline: &mut [Operation], clock: Clock) {
        let Some(mut stream) = self.stream.take() else { return };
        let exchange = async {
            stream.write_all(&encode_pipeline(rows, pipeline)).await.ok()?;
            read_replies(&mut stream, pipeline, clock).await
        };
        if let Ok(Some(())) = tokio::time::timeout(TIMEOUT, exchange).await {
            self.stream = Some(stream);
        }
    }
}

pub fn encode_pipeline(rows: Rows, pipeline: &[Operation]) -> Vec<u8> {
    let commands = pipeline.iter().flat_map(|operation| operation.commands(rows));
    commands.map(|command| encode(&command)).collect::<Vec<_>>().concat()
}

/// `None` if the connection closes first.
pub async fn read_replies(
    stream: &mut (impl AsyncBufRead + Unpin + Send),
    pipeline: &mut [Operation],
    clock: Clock,
) -> Option<()> {
    for operation in pipeline {
        if operation.form == Form::Transaction {
            assert_eq!(Reply::read(stream).await?, "OK", "a refused MULTI lets its commands loose");
            for _ in &operation.steps {
                Reply::read(stream).await?;
            }
        }
        let reply = Reply::read(stream).await?;
        operation.end = clock.now();
        operation.outcome = interpret(operation, &reply);
    }
    Some(())
}

fn interpret(operation: &mut Operation, reply: &Reply) -> Outcome {
    if reply.is_error() {
        let unknown = reply.raw.starts_with(b"-ERR outcome unknown");
        return if unknown { Outcome::Unknown } else { Outcome::Refused };
    }
    if reply.items.iter().any(Reply::is_error) {
        return Outcome::Unknown;
    }
    let one_reply =
        operation.form == Form::Single || (operation.form == Form::Batch && operation.is_write());
    for (index, step) in operation.steps.iter_mut().enumerate() {
        let part = if one_reply { Some(reply) } else { reply.items.get(index) };
        step.answer = answer(step, part.unwrap_or_else(|| panic!("{reply:?} is too short")));
    }
    Outcome::Answered
}

fn answer(step: &Step, reply: &Reply) -> Answer {
    match step.action {
        Action::Read | Action::Increment => Answer::Value(value(step.map, reply)),
        Action::Swap { .. } => Answer::Applied(!reply.is_nil()),
        Action::Delete => Answer::Applied(reply.integer() == 1),
        Action::Set(_) | Action::Evict => Answer::Silent,
    }
}

pub fn value(map: Map, reply: &Reply) -> Value {
    let text = reply.optional()?;
    let number = match map {
        Map::Json => serde_json::from_str::<serde_json::Value>(&text)
            .ok()
            .and_then(|json| json["v"].as_i64()),
        _ => text.parse().ok(),
    };
    Some(number.unwrap_or_else(|| panic!("{reply:?} is no value of the {map:?} map")))
}
