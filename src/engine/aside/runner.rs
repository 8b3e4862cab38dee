//! Runs a client's commands on `aside` keys. Redis itself runs each one, so the replies and the
//! atomicity are its own; lua/aside_check.lua, in the same transaction, keeps stale values out.

use std::collections::HashSet;
use std::slice;

use bytes::Bytes;
use futures_util::future::join_all;

use super::checks::{CANNOT_WAIT, Checks, Unchecked, Verdict, parse_verdicts};
use super::command::AsideCommand;
use super::effect::Write;
use super::ledger::{Ledger, Ledgers};
use super::open_misses::{OpenMisses, Waiting};
use super::transaction::{Encoded, Outcome, Session, Transaction};
use crate::copies::evictor::Evictor;
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::mapping::schema::Route;
use crate::redis::commands::Role;
use crate::redis::{Call, Link, RedisError};
use crate::resp::{Frame, decisive_reply};

const MAY_LOSE_PLAIN_DATA: &str = "nothing was moved, since the aside key would drop it: its \
                                   rows have just changed, or the cache is not trusted";

/// Carries encoded commands to Redis, with none of another client's in between.
pub trait Carrier: Send {
    /// Returns the first error, if there is one, or else the last reply.
    fn carry(&mut self, commands: &Encoded) -> impl Future<Output = Result<Bytes, Failure>> + Send;
}

impl Carrier for &Link {
    fn carry(&mut self, sent: &Encoded) -> impl Future<Output = Result<Bytes, Failure>> + Send {
        let replies = self.send(sent.commands.iter().map(|command| &**command));
        async { Ok(decisive_reply(replies.await.map_err(Failure::unanswered)?)) }
    }
}

pub struct Runner<'a> {
    pub(super) ledgers: &'a Ledgers,
    pub(super) evictor: &'a Evictor,
    pub(super) misses: &'a OpenMisses,
    pub(super) session: Session,
}

impl Runner<'_> {
    /// Runs commands of a pipeline in one round trip. Returns the replies of the first few, which
    /// are all of them unless Redis refuses some.
    pub async fn run_pipeline(&self, link: &Link, commands: &[AsideCommand<'_>]) -> Vec<Bytes> {
        let groups = with_distinct_keys(commands);
        let mut replies = match groups[..] {
            [only] => self.run_together(link, only).await,
            _ => self.run_in_turn(link, &groups).await,
        };
        if commands.len() > 1
            && replies.as_ref().is_err_and(|failure| !failure.is_outcome_unknown())
        {
            replies = self.run_together(link, &commands[..1]).await;
        }
        // Redis refuses every MULTI when it is out of memory, even one that would free some.
        let first = &commands[0];
        let cannot_store = !first.info.needs_memory && first.info.role != Role::Script;
        if cannot_store && replies.as_ref().is_err_and(|refusal| refusal.has_code("OOM")) {
            replies = self.run_without_transaction(link, first).await;
        }
        replies.unwrap_or_else(|failure| vec![failure.encode()])
    }

    /// Runs a client's own transaction. `None` if a watched key has changed.
    pub async fn run_transaction(
        &self,
        carrier: &mut impl Carrier,
        commands: &[AsideCommand<'_>],
    ) -> Result<Option<Vec<Bytes>>, Failure> {
        let ledger = self.prepare(commands).await?;
        let transaction = Transaction::new(&ledger, self.misses, commands, &self.session);
        let sent = transaction.encode(true, CANNOT_WAIT);
        let reply = carrier.carry(&sent).await?;
        match transaction.decode(&sent, &reply) {
            Some(outcome) => self.finish(&ledger, transaction, outcome).await.map(Some),
            None => Failure::check_reply(&reply).map(|()| None),
        }
    }

    /// Does what must precede a command that stores nothing, and that cannot run in a transaction.
    pub async fn check_before_blocking(&self, command: &AsideCommand<'_>) -> Result<(), Failure> {
        let ledger = self.prepare(slice::from_ref(command)).await?;
        let keys: Vec<_> = command.keys.iter().map(|key| key.as_read_only()).collect();
        for key in &keys {
            let checks = Checks::new(&ledger, self.misses, [key].into_iter());
            run_calls(&checks, checks.before(CANNOT_WAIT)).await?;
        }
        Ok(())
    }

    async fn run_together(
        &self,
        mut link: &Link,
        commands: &[AsideCommand<'_>],
    ) -> Result<Vec<Bytes>, Failure> {
        let repeatable = commands.iter().all(AsideCommand::is_repeatable);
        let (mut waiting, mut first_try) = (Waiting::start(), None::<Vec<Bytes>>);
        loop {
            let ledger = self.prepare(commands).await?;
            let transaction = Transaction::new(&ledger, self.misses, commands, &self.session);
            let waited = if repeatable { waiting.so_far(self.misses) } else { CANNOT_WAIT };
            let load_script = !repeatable || first_try.is_some();
            let sent = transaction.encode(load_script, waited);
            let reply = link.carry(&sent).await?;
            let mut outcome = transaction.decode(&sent, &reply).ok_or_else(|| refusal(&reply))?;
            match outcome.unchecked {
                Some(Unchecked::Wait) => waiting.pause().await,
                Some(Unchecked::ScriptMissing) if !load_script => first_try = Some(outcome.replies),
                _ => {
                    // Only the first DEL found anything to count.
                    for (nth, reply) in first_try.into_iter().flatten().enumerate() {
                        if commands[nth].keys.iter().all(|key| key.effect.write == Write::Delete) {
                            outcome.replies[nth] = reply;
                        }
                    }
                    return self.finish(&ledger, transaction, outcome).await;
                }
            }
        }
    }

    /// Sends a transaction for each group before it reads any reply.
    async fn run_in_turn(
        &self,
        link: &Link,
        groups: &[&[AsideCommand<'_>]],
    ) -> Result<Vec<Bytes>, Failure> {
        let ledger = &self.ledgers.open(groups.iter().flat_map(|group| routes(group)))?;
        let mut under_way = Vec::new();
        for (nth, &commands) in groups.iter().enumerate() {
            let transaction = Transaction::new(ledger, self.misses, commands, &self.session);
            let sent = transaction.encode(nth == 0, CANNOT_WAIT);
            let replies = link.send(sent.commands.iter().map(|command| &**command));
            under_way.push((transaction, sent, replies));
        }
        // Side by side, so that a silent proxy is waited for once. The inner error is Redis's refusal.
        let finishing = under_way.into_iter().map(|(transaction, sent, replies)| async move {
            let reply = replies.await.map(decisive_reply).map_err(Failure::unanswered)?;
            match transaction.decode(&sent, &reply) {
                Some(outcome) => self.finish(ledger, transaction, outcome).await.map(Ok),
                None => Ok(Err(reply)),
            }
        });
        let finished = join_all(finishing.collect::<Vec<_>>()).await;
        let (mut replies, mut refused, mut first_refusal) = (Vec::new(), Vec::new(), None);
        for (commands, finished) in groups.iter().zip(finished) {
            let ran = match finished {
                Ok(Ok(replies)) => Ok(replies),
                Ok(Err(reply)) => {
                    refused.extend(vec![reply.clone(); commands.len()]);
                    first_refusal.get_or_insert(reply);
                    continue;
                }
                Err(failure) => Err(failure),
            };
            // Refused commands can be tried again only if nothing after them has run.
            replies.append(&mut refused);
            replies.extend(ran.unwrap_or_else(|failure| vec![failure.encode(); commands.len()]));
        }
        match first_refusal {
            Some(reply) if replies.is_empty() => Err(refusal(&reply)),
            _ => Ok(replies),
        }
    }

    /// The same checks with no transaction, for a command that stores nothing.
    async fn run_without_transaction(
        &self,
        link: &Link,
        command: &AsideCommand<'_>,
    ) -> Result<Vec<Bytes>, Failure> {
        let commands = slice::from_ref(command);
        let ledger = self.prepare(commands).await?;
        let transaction = Transaction::new(&ledger, self.misses, commands, &self.session);
        let checks = &transaction.checks;
        let before = run_calls(checks, checks.before(CANNOT_WAIT)).await?;
        let reply = link.send([command.args().bytes()]).await.map_err(Failure::unanswered)?;
        let after = run_calls(checks, checks.after(transaction.acks.text())).await?;
        run_calls(checks, checks.fallbacks()).await?;
        let outcome =
            transaction.conclude(&[reply], if after.is_empty() { &before } else { &after });
        self.finish(&ledger, transaction, outcome).await
    }

    /// Refuses to move plain data to where it would be dropped. If a change comes after this, the
    /// data is as good as stored and then evicted.
    async fn prepare(&self, commands: &[AsideCommand<'_>]) -> Result<Ledger, Failure> {
        let ledger = self.ledgers.open(routes(commands))?;
        for target in commands.iter().filter_map(AsideCommand::takes_plain_data) {
            let keys = commands.iter().flat_map(|command| &command.keys);
            let checks = Checks::new(&ledger, self.misses, keys.filter(|k| k.name == target.name));
            let verdicts = parse_verdicts(&run_calls(&checks, checks.ahead()).await?);
            if verdicts != Ok(vec![Verdict::Stored]) && crate::sabotage::holds("aside-moves") {
                return Err(Failure::new(MAY_LOSE_PLAIN_DATA));
            }
        }
        Ok(ledger)
    }

    /// Returns once every proxy shows the writes. It also makes up for checks that did not run, or
    /// that ran on a Cluster whose slots were moving.
    async fn finish(
        &self,
        ledger: &Ledger,
        Transaction { commands, checks, acks, .. }: Transaction<'_>,
        outcome: Outcome,
    ) -> Result<Vec<Bytes>, Failure> {
        self.ledgers.trust.forget(checks.written_keys());
        acks.wait().await;
        let on_cluster = ledger.links.shards.layout.is_some();
        let mut keys = commands.iter().flat_map(|command| &command.keys);
        if outcome.unchecked.is_some() && keys.any(|key| !key.effect.is_blind) {
            self.ledgers.history.note_unrecorded_miss();
        }
        if let Some(Unchecked::Failed(line)) = &outcome.unchecked
            && !on_cluster
            && commands.iter().all(AsideCommand::is_repeatable)
        {
            return Err(RedisError::Refused(line.clone()).into());
        }
        // An eviction reaches whoever still trusts a slot's former owner.
        if on_cluster && (outcome.unchecked.is_some() || !ledger.is_current()) {
            self.evictor.evict(&written(commands).collect::<Vec<_>>()).await?;
        }
        Ok(outcome.replies)
    }
}

/// A key is judged once in a transaction, so a pipeline's next command on it starts another.
fn with_distinct_keys<'c, 'a>(commands: &'c [AsideCommand<'a>]) -> Vec<&'c [AsideCommand<'a>]> {
    let (mut groups, mut start, mut seen) = (Vec::new(), 0, HashSet::new());
    for (nth, command) in commands.iter().enumerate() {
        if command.keys.iter().any(|key| seen.contains(&key.name)) {
            groups.push(&commands[start..nth]);
            start = nth;
            seen.clear();
        }
        seen.extend(command.keys.iter().map(|key| &key.name));
    }
    groups.push(&commands[start..]);
    groups
}

fn routes<'a>(commands: &[AsideCommand<'a>]) -> impl Iterator<Item = &'a Route> {
    commands.iter().flat_map(|command| &command.keys).map(|key| key.route)
}

fn written(commands: &[AsideCommand]) -> impl Iterator<Item = Key> {
    let keys = commands.iter().flat_map(|command| &command.keys);
    keys.filter(|key| key.effect.write != Write::None).filter_map(|key| {
        Some(Key { map: key.route.map.as_ref().ok()?.clone(), name: key.name.clone() })
    })
}

async fn run_calls(checks: &Checks<'_>, calls: Vec<Call>) -> Result<Vec<Frame>, Failure> {
    let mut replies = Vec::new();
    for call in calls {
        replies.push(checks.home().run(&call).await?);
    }
    Ok(replies)
}

/// For the reply to a transaction of which nothing ran.
fn refusal(reply: &[u8]) -> Failure {
    Failure::check_reply(reply)
        .err()
        .unwrap_or_else(|| Failure::new("Redis did not run the command"))
}
