//! Sends commands to a slot's node, and follows them to wherever the slot has gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::layout::{Layout, Node};
use super::merge::error;
use super::node_links::NodeLinks;
use crate::redis::link::Replies;
use crate::redis::{Link, RedisError};
use crate::resp::ReplyScanner;
use crate::sabotage;

const ASKING: &[u8] = b"*1\r\n$6\r\nASKING\r\n";
const CLUSTER_DOWN: &str = "ERR Redis: the Cluster is down";
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// Commands that must reach one node together. The last one's reply is the one that counts.
#[derive(Clone, Copy)]
pub struct NodeRequest<'a> {
    pub slot: Option<usize>,
    pub commands: &'a [&'a [u8]],
    /// For a script, whose own error can look like a redirect: a command on the same keys that
    /// does nothing. A redirect is Redis's only if this gets one too.
    pub probe: Option<&'a [u8]>,
}

impl<'a> NodeRequest<'a> {
    pub fn new(slot: Option<usize>, commands: &'a [&'a [u8]]) -> Self {
        Self { slot, commands, probe: None }
    }
}

pub enum Answer {
    Final(Bytes),
    /// With the reply that said so. Nothing has run, unless a script made that reply up.
    Redirected(Redirect, Bytes),
}

pub enum Redirect {
    To {
        host: String,
        port: u16,
        asking: bool,
    },
    /// The keys are on both sides of a migration.
    TryAgain,
}

/// A request that has been sent, or the reason why it could not be.
pub struct Sent(Result<Replies, RedisError>);

impl Sent {
    pub async fn answer(self) -> Answer {
        let mut replies = match self.0 {
            Ok(replies) => match replies.await {
                Ok(replies) => replies,
                Err(cause) => return Answer::Final(error(&cause.lost())),
            },
            Err(cause) => return Answer::Final(error(&cause.unsent())),
        };
        loop {
            match Answer::of(take_reply(&mut replies)) {
                // An error in a transaction says more than the EXECABORT that follows it.
                Answer::Final(reply) if !replies.is_empty() && !reply.starts_with(b"-") => {}
                answer => return answer,
            }
        }
    }
}

impl Answer {
    pub fn of(reply: Bytes) -> Self {
        if reply.starts_with(b"-CLUSTERDOWN") {
            return Self::Final(error(CLUSTER_DOWN));
        }
        match Redirect::parse(&reply) {
            Some(redirect) => Self::Redirected(redirect, reply),
            None => Self::Final(reply),
        }
    }
}

/// Takes the first of several whole replies.
pub fn take_reply(replies: &mut Bytes) -> Bytes {
    let len = ReplyScanner::default().scan(replies).ok().flatten();
    replies.split_to(len.unwrap_or(replies.len()))
}

impl Redirect {
    pub fn parse(reply: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(reply.strip_prefix(b"-")?).ok()?.split_whitespace();
        let asking = match words.next()? {
            "TRYAGAIN" => {
                return reply
                    .starts_with(b"-TRYAGAIN Multiple keys request")
                    .then_some(Self::TryAgain);
            }
            "MOVED" => false,
            "ASK" => true,
            _ => return None,
        };
        let (host, port) = words.nth(1)?.rsplit_once(':')?;
        Some(Self::To { host: host.to_owned(), port: port.parse().ok()?, asking })
    }
}

impl NodeLinks {
    /// The link that the layout gives for a slot.
    pub async fn link_for(&self, slot: Option<usize>) -> Result<Arc<Link>, RedisError> {
        let layout = self.cluster.layout().await?;
        match slot {
            Some(slot) => self.link(&layout.shards()[layout.owner(slot)]).await,
            None => Ok(self.any(&layout).await?.1),
        }
    }

    pub fn send(
        &self,
        link: &Result<Arc<Link>, RedisError>,
        asking: bool,
        commands: &[&[u8]],
    ) -> Sent {
        let caching = self.client.as_ref().and_then(|client| client.caching.as_deref());
        let all =
            asking.then_some(ASKING).into_iter().chain(caching).chain(commands.iter().copied());
        Sent(link.as_ref().map(|link| link.send(all)).map_err(RedisError::clone))
    }

    pub async fn run_request(&self, request: NodeRequest<'_>) -> Bytes {
        self.follow(request, None).await.0
    }

    /// Returns the reply, and the link that it came over.
    pub async fn follow(
        &self,
        request: NodeRequest<'_>,
        mut redirect: Option<Redirect>,
    ) -> (Bytes, Option<Arc<Link>>) {
        // Counted from the first redirect, since a command may block for long before it.
        let mut first = None;
        for attempt in 0u32.. {
            let (link, asking) = self.next_link(request.slot, redirect).await;
            match self.send(&link, asking, request.commands).answer().await {
                Answer::Final(reply) => return (reply, link.ok()),
                Answer::Redirected(next, reply) => {
                    // TRYAGAIN from the importing node is not probed: the migration may end first,
                    // and the probe's success would make a real redirect look made up.
                    let is_arriving = asking && matches!(next, Redirect::TryAgain);
                    if let Some(probe) = request.probe.filter(|_| !is_arriving)
                        && let Answer::Final(probed) =
                            self.send(&link, asking, &[probe]).answer().await
                    {
                        // If the probe failed, the redirect may be real, and a client must never see one.
                        let is_lost = link.as_ref().is_ok_and(|link| link.is_closed());
                        let failed = (is_lost || probed == error(CLUSTER_DOWN))
                            && sabotage::holds("failed-probe");
                        return (if failed { probed } else { reply }, link.ok());
                    }
                    redirect = Some(next);
                }
            }
            if first.get_or_insert_with(Instant::now).elapsed() > self.cluster.command_timeout {
                break;
            }
            if attempt >= 2 {
                tokio::time::sleep(Duration::from_millis(attempt.into()).min(LONGEST_PAUSE)).await;
            }
        }
        let cause = "ERR Redis: the keys are in the middle of a slot migration; nothing was run";
        (error(cause), None)
    }

    /// The link for the next attempt, and whether it needs ASKING. A script can make up a redirect
    /// to any address, so only one to a known primary is followed.
    async fn next_link(
        &self,
        slot: Option<usize>,
        redirect: Option<Redirect>,
    ) -> (Result<Arc<Link>, RedisError>, bool) {
        if let Some(Redirect::To { host, port, asking }) = redirect {
            let find = |layout: Arc<Layout>| -> Option<Arc<Node>> {
                let is_named = |Node { report, .. }: &Node| {
                    report.port == port && [&*report.ip, &report.hostname, ""].contains(&&*host)
                };
                layout.primaries.iter().find(|node| is_named(node)).cloned()
            };
            let mut node = self.cluster.layout().await.ok().and_then(find);
            if node.is_none() {
                node = self.cluster.survey().await.ok().and_then(find);
            } else if !asking {
                self.cluster.survey_soon();
            }
            if let Some(node) = node {
                return (self.link(&node).await, asking);
            }
        }
        (self.link_for(slot).await, false)
    }
}
