//! A client of one proxy. It reconnects, and never repeats a command.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::checker::history::{Action, Answer, Form, Map, Operation, Outcome, Rows, Step, Value};
use crate::clock::Clock;
use crate::harness::{Reply, encode};
use crate::traffic::Session;
use crate::world::Node;

const TIMEOUT: Duration = Duration::from_secs(10);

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

impl Session for Connection {
    async fn connect(&mut self) -> bool {
        if self.stream.is_none()
            && let Some(address) = self.node.address()
            && let Ok(stream) = TcpStream::connect(address).await
            && stream.set_nodelay(true).is_ok()
        {
            self.stream = Some(BufReader::new(stream));
        }
        self.stream.is_some()
    }

    async fn perform(&mut self, rows: Rows, pipeline: &mut [Operation], clock: Clock) {
        let Some(mut stream) = self.stream.take() else { return };
        let exchange = exchange(&mut stream, rows, pipeline, clock);
        if let Ok(Some(())) = tokio::time::timeout(TIMEOUT, exchange).await {
            self.stream = Some(stream);
        }
    }
}

async fn exchange(
    stream: &mut BufReader<TcpStream>,
    rows: Rows,
    pipeline: &mut [Operation],
    clock: Clock,
) -> Option<()> {
    let commands = pipeline.iter().flat_map(|operation| operation.commands(rows));
    let bytes = commands.map(|command| encode(&command)).collect::<Vec<_>>().concat();
    stream.write_all(&bytes).await.ok()?;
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
