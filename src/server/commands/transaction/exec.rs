//! EXEC: runs a transaction's mapped part and its part for Redis, and joins their replies.

use bytes::Bytes;

use super::multi::{Multi, Queued};
use super::watch::Watches;
use crate::engine::{Engine, Outcome, Replies};
use crate::failure::Failure;
use crate::mapping::group::AtomicGroup;
use crate::resp::{Args, Protocol, Writer, elements};
use crate::server::commands::{aside, intercept, session, tracking};
use crate::server::connection::{CommandResult, Hangup, RedisConnections, Relay, Session};
use crate::server::replies::write_reply;
use crate::server::routing::Policy;
use crate::server::shared::Shared;

const ABORTED: &str = "EXECABORT Transaction discarded because of previous errors.";
const HALF_DONE: &str = "ERR the rows were written, but Redis did not confirm the rest";

/// A transaction that the client has closed with EXEC.
pub struct Exec {
    multi: Multi,
    watches: Watches,
    /// Whether Redis has been sent the MULTI.
    on_redis: bool,
}

impl Exec {
    pub fn new(multi: Multi, watches: Watches, on_redis: bool) -> Self {
        Self { multi, watches, on_redis }
    }

    pub async fn run(
        mut self,
        shared: &Shared,
        session: &mut Session,
        relay: &mut Relay,
        policy: &Policy,
        exec: Args<'_>,
    ) -> CommandResult {
        // Redis must rule on its own watches, and a watch that it never got has failed.
        let watch_is_lost = self.watches.on_redis() && relay.redis.dedicated().is_none();
        if self.watches.on_redis()
            && !self.on_redis
            && !self.multi.held.has_aside_keys()
            && let Some(dedicated) = relay.redis.dedicated_mut()
        {
            self.multi.begin_on(dedicated, 0);
            self.on_redis = true;
        }
        let aborted = self.multi.must_abort(&shared.config);
        if self.on_redis && !aborted && self.is_all_plain() {
            return relay.forward(session, exec, false).await;
        }
        relay.drain(session).await?;
        let redis_aborted = self.on_redis
            && relay.redis.dedicated().is_none_or(|dedicated| dedicated.queue_failed());
        let group =
            if aborted || redis_aborted { Err(ABORTED.into()) } else { self.take_group(policy) };
        match group {
            Ok(Some(group)) if !watch_is_lost => {
                let reply = self.run_parts(shared, session, relay, policy, group, exec).await?;
                relay.reply(session, |out| out.raw(&reply));
                Ok(())
            }
            Ok(_) => {
                self.abandon(&mut relay.redis);
                relay.reply(session, |out| out.nil_array());
                Ok(())
            }
            Err(error) => {
                self.abandon(&mut relay.redis);
                Err(error.into())
            }
        }
    }

    fn is_all_plain(&self) -> bool {
        self.multi.order().iter().all(|queued| matches!(queued, Queued::Plain))
            && !self.watches.has_rows()
    }

    /// Whether its part for Redis writes anything.
    fn writes_to_redis(&self) -> bool {
        self.multi.writes.plain || self.multi.writes.aside
    }

    fn abandon(&self, redis: &mut RedisConnections) {
        redis.abandon_transaction(self.on_redis, self.watches.on_redis());
    }

    /// The mapped part. `None` if a watch is known to have failed.
    fn take_group(&mut self, policy: &Policy) -> Result<Option<AtomicGroup>, String> {
        let commands = self.multi.take_mapped();
        // The user's rules may have changed while the transaction was open.
        for command in &commands {
            policy.authorise_as(&command.args().iter().collect::<Vec<_>>())?;
        }
        let watched = self.watches.rows(self.multi.schema());
        Ok(watched.map(|watched| AtomicGroup { commands, watched, is_multi: true }))
    }

    /// Runs both parts, and returns the reply to EXEC.
    async fn run_parts(
        &self,
        shared: &Shared,
        session: &mut Session,
        relay: &mut Relay,
        policy: &Policy,
        group: AtomicGroup,
        exec: Args<'_>,
    ) -> Result<Bytes, Hangup> {
        // The part that can still call the whole transaction off goes first.
        let writes_rows = self.multi.writes.rows;
        let rows_first = self.writes_to_redis()
            && (!group.watched.is_empty() || writes_rows && !self.watches.on_redis());
        let mapped;
        let plain;
        if rows_first {
            mapped = run_on_rows(&shared.engine, policy, group, session.protocol()).await;
            if let Some(reply) = reply_unless_ran(&mapped, session.protocol()) {
                self.abandon(&mut relay.redis);
                return Ok(reply);
            }
            plain = match self.run_on_redis(shared, session, relay, policy, exec).await? {
                Ok(replies) => replies,
                Err(_) if writes_rows => return Ok(Failure::coded(HALF_DONE).encode()),
                Err(reply) => return Ok(reply),
            };
        } else {
            plain = match self.run_on_redis(shared, session, relay, policy, exec).await? {
                Ok(replies) => replies,
                Err(reply) => return Ok(reply),
            };
            tracking::track_rows(&shared.engine, session, relay, &group).await?;
            mapped = run_on_rows(&shared.engine, policy, group, session.protocol()).await;
        }
        let plain = self.intercept_replies(shared, session, &mut relay.redis, &plain).await;
        Ok(self.join(mapped, plain, session.protocol()))
    }

    /// Returns the array of replies if Redis ran its part, and as an error any other reply to EXEC.
    async fn run_on_redis(
        &self,
        shared: &Shared,
        session: &Session,
        relay: &mut Relay,
        policy: &Policy,
        exec: Args<'_>,
    ) -> Result<Result<Bytes, Bytes>, Hangup> {
        let reply = if self.multi.held.has_aside_keys() {
            self.run_held(shared, session, relay, policy).await?
        } else if self.on_redis {
            let answer = relay.ask(session, exec.bytes()).await?;
            answer.unwrap_or_else(|error| Failure::coded(error.lost()).encode())
        } else {
            return Ok(Ok(Bytes::new()));
        };
        Ok(if elements(&reply).is_some() { Ok(reply) } else { Err(reply) })
    }

    /// Runs the commands that were held for their `aside` keys, and returns what Redis would answer
    /// to EXEC.
    async fn run_held(
        &self,
        shared: &Shared,
        session: &Session,
        relay: &mut Relay,
        policy: &Policy,
    ) -> Result<Bytes, Hangup> {
        let outcome = match self.multi.held.commands(policy) {
            Ok(commands) => {
                let ends_in = self.multi.database;
                aside::run_transaction(shared, session, relay, policy, &commands, ends_in).await?
            }
            Err(denial) => Err(Failure::coded(denial)),
        };
        let mut reply = Vec::new();
        let mut out = Writer::new(&mut reply, session.protocol());
        match outcome {
            Ok(Some(replies)) => {
                out.array(replies.len());
                for reply in &replies {
                    out.raw(reply);
                }
            }
            Ok(None) => out.nil_array(),
            Err(failure) => {
                out.error(&failure.line());
                // It may have failed before Redis got the EXEC that ends the watches.
                relay.redis.abandon_transaction(false, self.watches.on_redis());
            }
        }
        Ok(reply.into())
    }

    /// Mirrors what Redis did to the session, and returns its replies as the client may see them.
    async fn intercept_replies(
        &self,
        shared: &Shared,
        session: &mut Session,
        redis: &mut RedisConnections,
        plain: &[u8],
    ) -> Vec<Vec<u8>> {
        let sent = self.multi.order().iter().filter(|queued| !matches!(queued, Queued::Mapped));
        let mut replies = Vec::new();
        for (queued, reply) in sent.zip(elements(plain).unwrap_or_default()) {
            replies.push(match queued {
                Queued::Intercepted(role, command) => {
                    session::mirror(shared, session, redis, *role, command.args(), reply).await;
                    intercept::reply(&shared.engine, &session.login, *role, reply, true).await
                }
                _ => reply.to_vec(),
            });
        }
        replies
    }

    /// Puts the replies of the two parts back in the order of their commands.
    fn join(&self, mapped: Outcome, plain: Vec<Vec<u8>>, protocol: Protocol) -> Bytes {
        let mapped_replies = match mapped {
            Outcome::Ran(replies) => replies,
            // Redis has written, so the error is only the reply to each mapped command.
            Outcome::Failed(failure) if self.writes_to_redis() => {
                Replies::from_elem(Err(failure), self.multi.order().len())
            }
            _ => return reply_unless_ran(&mapped, protocol).unwrap_or_default(),
        };
        let mut mapped_replies = mapped_replies.into_iter();
        let mut next_mapped = || {
            mapped_replies
                .next()
                .unwrap_or_else(|| Err(Failure::new("a mapped command got no reply")))
        };
        let mut plain_replies = plain.into_iter();
        let mut next_plain = || plain_replies.next().unwrap_or_default();
        let mut reply = Vec::new();
        let mut out = Writer::new(&mut reply, protocol);
        out.array(self.multi.order().len());
        for queued in self.multi.order() {
            match queued {
                Queued::Plain | Queued::Intercepted(..) => out.raw(&next_plain()),
                Queued::Mapped => write_reply(&next_mapped(), &mut out),
                Queued::Both(join) => match (next_mapped(), next_plain()) {
                    (Ok(mapped), plain) => join.write(&mapped, &plain, &mut out),
                    (failed, _) => write_reply(&failed, &mut out),
                },
            }
        }
        reply.into()
    }
}

/// The reply to EXEC, if its mapped part did not run.
fn reply_unless_ran(mapped: &Outcome, protocol: Protocol) -> Option<Bytes> {
    match mapped {
        Outcome::Ran(_) => None,
        Outcome::Failed(failure) => Some(failure.encode()),
        Outcome::WatchFailed => {
            let mut reply = Vec::new();
            Writer::new(&mut reply, protocol).nil_array();
            Some(reply.into())
        }
    }
}

async fn run_on_rows(
    engine: &Engine,
    policy: &Policy,
    group: AtomicGroup,
    protocol: Protocol,
) -> Outcome {
    if group.keys().next().is_none() {
        return Outcome::Ran(Replies::new());
    }
    engine.execute(policy.keys.schema.clone(), group, protocol).await
}
