//! EXEC: runs a transaction's mapped part and its plain part, and joins their replies.

use bytes::Bytes;

use super::{Multi, Queued, Watches};
use crate::failure::Failure;
use crate::mapping::unit::Unit;
use crate::resp::{Args, Writer, elements};
use crate::server::client::{Client, Hangup};
use crate::server::mapped::Context;

const ABORTED: &str = "EXECABORT Transaction discarded because of previous errors.";

impl Client {
    pub(super) async fn exec(
        &mut self,
        context: &Context,
        mut multi: Multi,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        // Redis must rule on its own watches, and a watch that it never got has failed.
        let watch_lost = self.watches.on_redis && self.own.is_none();
        let (is_watching, has_aside_keys) = (self.watches.on_redis, multi.held.has_aside_keys());
        if let Some(own) = self.own.as_mut().filter(|_| is_watching && !has_aside_keys) {
            multi.begin_on(own, 0);
        }
        multi.aborted |= multi.has_unknown_command
            && multi.writes_rows
            && !self.shared.config.allow_non_atomic_multi;
        let all_plain = multi.order.iter().all(|queued| matches!(queued, Queued::Plain))
            && self.watches.rows.is_empty();
        if all_plain && multi.on_redis && !multi.aborted {
            self.watches = Watches::default();
            self.forward_own(args, false).await;
            return Ok(());
        }
        self.drain_own().await?;
        if multi.aborted || multi.on_redis && self.own.as_ref().is_none_or(|own| own.queue_failed) {
            self.abandon(multi.on_redis);
            return self.conclude(|writer| writer.error(ABORTED));
        }
        let unit = match self.unit(context, &mut multi) {
            Ok(Some(unit)) if !watch_lost => unit,
            refused => {
                self.abandon(multi.on_redis);
                return self.conclude(|writer| match refused {
                    Ok(_) => writer.nil_array(),
                    Err(denial) => writer.error(&denial),
                });
            }
        };
        // The side that can still call the whole transaction off goes first.
        multi.writes_plain |= multi.writes_aside;
        let rows_first = multi.writes_plain
            && (!unit.watched.is_empty() || multi.writes_rows && !self.watches.on_redis);
        let (mut unit, mut mapped, mut plain) = (Some(unit), Vec::new(), Bytes::new());
        if rows_first {
            mapped = self.run_unit(context, unit.take()).await;
            if elements(&mapped).is_none() {
                self.abandon(multi.on_redis);
                return self.conclude(|writer| writer.raw(&mapped));
            }
        }
        self.watches = Watches::default();
        if multi.on_redis || has_aside_keys {
            let answer = match has_aside_keys {
                true => Ok(self.exec_held(context, &multi, is_watching).await?),
                false => self.ask_own(args.bytes()).await?,
            };
            plain = match answer {
                Ok(reply) if elements(&reply).is_some() => reply,
                _ if rows_first && multi.writes_rows => {
                    return self.conclude(|writer| {
                        writer
                            .error("ERR the rows were written, but Redis did not confirm the rest")
                    });
                }
                Ok(reply) => return self.conclude(|writer| writer.raw(&reply)),
                Err(error) => return self.conclude(|writer| writer.error(&error.lost())),
            };
        }
        if let Some(unit) = unit {
            self.track(&unit).await?;
            mapped = self.run_unit(context, Some(unit)).await;
        }
        let reply = self.join(&multi, &mapped, &plain).await;
        self.conclude(|writer| writer.raw(&reply))
    }

    /// Returns what Redis would answer to EXEC.
    async fn exec_held(
        &mut self,
        context: &Context,
        multi: &Multi,
        is_watching: bool,
    ) -> Result<Bytes, Hangup> {
        let outcome = match multi.held.commands(context) {
            Ok(commands) => {
                self.exec_aside(context, &commands, multi.database, is_watching).await?
            }
            Err(denial) => Err(Failure::coded(denial)),
        };
        let mut reply = Vec::new();
        let mut out = Writer::new(&mut reply, self.login.protocol);
        match outcome {
            Ok(Some(replies)) => {
                out.array(replies.len());
                replies.iter().for_each(|reply| out.raw(reply));
            }
            Ok(None) => out.nil_array(),
            Err(failure) => {
                out.error(&failure.line());
                // It may have failed before Redis got the EXEC that ends the watches.
                self.watches.on_redis = is_watching;
                self.abandon(false);
            }
        }
        Ok(reply.into())
    }

    /// `None` if a watch is known to have failed.
    fn unit(&self, context: &Context, multi: &mut Multi) -> Result<Option<Unit>, String> {
        // The user's rules may have changed while the transaction was open.
        for step in &multi.steps {
            context.authorise_as(&step.command.args().iter().collect::<Vec<_>>())?;
        }
        let watched =
            self.watches.rows.iter().map(|(name, version)| multi.schema.key(name).zip(*version));
        let steps = std::mem::take(&mut multi.steps);
        Ok(watched.collect::<Option<_>>().map(|watched| Unit { steps, watched, is_multi: true }))
    }

    async fn run_unit(&self, context: &Context, unit: Option<Unit>) -> Vec<u8> {
        match unit.filter(|unit| unit.keys().next().is_some()) {
            Some(unit) => {
                self.shared.engine.execute(context.schema.clone(), unit, self.login.protocol).await
            }
            None => b"*0\r\n".to_vec(),
        }
    }

    async fn join(&mut self, multi: &Multi, mapped: &[u8], plain: &[u8]) -> Vec<u8> {
        // Once Redis has written, a failure of the mapped part is only that of its commands.
        let failed_alone = mapped.starts_with(b"-") && multi.writes_plain;
        let Some(rows) = elements(mapped).or_else(|| failed_alone.then(Vec::new)) else {
            self.note_plain_replies(multi, plain).await;
            return mapped.to_vec();
        };
        let mut rows = rows.into_iter().chain(std::iter::repeat(mapped));
        let mut keys = self.note_plain_replies(multi, plain).await.into_iter();
        let mut reply = Vec::new();
        let mut out = Writer::new(&mut reply, self.login.protocol);
        out.array(multi.order.len());
        for queued in &multi.order {
            match queued {
                Queued::Plain | Queued::Noted(..) => out.raw(&keys.next().unwrap_or_default()),
                Queued::Mapped => out.raw(rows.next().unwrap_or_default()),
                Queued::Both(join) => join.write(
                    rows.next().unwrap_or_default(),
                    &keys.next().unwrap_or_default(),
                    &mut out,
                ),
            }
        }
        reply
    }

    /// Takes note of what Redis did, and returns its replies as the client may see them.
    async fn note_plain_replies(&mut self, multi: &Multi, plain: &[u8]) -> Vec<Vec<u8>> {
        let sent = multi.order.iter().filter(|queued| !matches!(queued, Queued::Mapped));
        let mut replies = Vec::new();
        for (queued, reply) in sent.zip(elements(plain).unwrap_or_default()) {
            let mut polished = Vec::new();
            match queued {
                Queued::Noted(role, command) => {
                    self.take_note(*role, command.args(), reply).await;
                    self.polish(*role, reply, true, &mut polished).await;
                }
                _ => polished.extend_from_slice(reply),
            }
            replies.push(polished);
        }
        replies
    }
}
