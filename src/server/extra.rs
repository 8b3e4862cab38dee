//! The proxy's own commands: TL.WAIT, TL.EVICT, TL.EXPLAIN and TL.INFO.

use std::time::Duration;

use super::client::{Client, Hangup};
use super::mapped::{Context, lacks_map, wrong_arity};
use crate::config::Source;
use crate::resp::{Args, Writer, parse_integer};

impl Client {
    pub(super) async fn run_extra(
        &mut self,
        context: &Context,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        self.drain_own().await?;
        let mut reply = Vec::new();
        match self.extra(context, args, &mut Writer::new(&mut reply, self.login.protocol)).await {
            Ok(()) => self.reply(|writer| writer.raw(&reply)),
            Err(error) => self.refuse(&error),
        }
        Ok(())
    }

    async fn extra(
        &self,
        context: &Context,
        args: Args<'_>,
        out: &mut Writer<'_>,
    ) -> Result<(), String> {
        if !self.authenticated {
            return Err("NOAUTH Authentication required.".into());
        }
        if self.multi.is_some() {
            return Err("ERR Command not allowed inside a transaction".into());
        }
        let engine = &self.shared.engine;
        let key = |name| if context.maps_apply { context.key(name) } else { Ok(None) };
        let claim = |name| {
            let claims = context.other_claims.as_ref().filter(|_| context.maps_apply)?;
            claims.on_row(name, &context.schema)
        };
        let name = String::from_utf8_lossy(&args[0][..args[0].len().min(128)]).to_lowercase();
        match (name.as_str(), args.len()) {
            ("tl.wait", 1 | 2) => {
                let timeout = args
                    .get(1)
                    .map_or(Some(0), parse_integer)
                    .and_then(|ms| u64::try_from(ms).ok());
                self.wait(context, timeout.ok_or("ERR timeout is not an integer or out of range")?)
                    .await?;
                out.ok();
            }
            ("tl.evict", 2..) => {
                context.authorise_as(
                    &[&b"DEL"[..]].into_iter().chain(args.iter().skip(1)).collect::<Vec<_>>(),
                )?;
                if let Some(claim) = args.iter().skip(1).find_map(claim) {
                    return Err(lacks_map(claim));
                }
                let keys = args.iter().skip(1).filter_map(|name| key(name).transpose());
                let keys = keys.collect::<Result<Vec<_>, _>>()?;
                out.integer(if keys.is_empty() {
                    0
                } else {
                    engine.evictor.evict(&keys).await.map_err(|f| f.line())?
                });
            }
            ("tl.explain", 2) => {
                let key = key(&args[1])?;
                let is_hash = key.as_ref().is_some_and(|key| key.map.is_hash());
                context.authorise_as(&[if is_hash { b"HGETALL" } else { b"GET" }, &args[1]])?;
                match key {
                    Some(key) => out.text(&engine.explain(&key).await),
                    None if let Some(claim) = claim(&args[1]) => out.text(&format!(
                        "map:none; other proxies have claimed the key for '{}', so writes to it \
                         are refused here\r\n",
                        claim.key
                    )),
                    None => {
                        out.text("map:none; the key is unmapped and goes straight to Redis\r\n")
                    }
                }
            }
            ("tl.info", 1) => {
                context.authorise_as(&[b"INFO"])?;
                out.text(&super::status::info(&self.shared));
            }
            ("tl.wait" | "tl.evict" | "tl.explain" | "tl.info", _) => {
                return Err(wrong_arity(&name));
            }
            _ => {
                return Err(format!(
                    "ERR unknown command '{name}'; the proxy has TL.WAIT, TL.EVICT, TL.EXPLAIN and TL.INFO"
                ));
            }
        }
        Ok(())
    }

    /// A timeout of 0 is none. Once the queue is drained, the wait never exceeds `max_staleness`.
    async fn wait(&self, context: &Context, timeout_ms: u64) -> Result<(), String> {
        if context.user.is_none() {
            context.authorise_as(&[b"PING"])?;
        }
        let (engine, followed) =
            (&self.shared.engine, self.shared.config.changes.source == Source::Wal);
        if !followed && !engine.backends.config.get().queues_writes() {
            return Err("ERR TL.WAIT needs source = \"wal\"; with \"proxy-only\", SQL writes are not followed".into());
        }
        // Other proxies may cache what this one does not.
        if context.schema.routes.is_empty() && context.other_claims.is_none() {
            return Ok(());
        }
        let timeout =
            if timeout_ms == 0 { Duration::MAX } else { Duration::from_millis(timeout_ms) };
        let started = std::time::Instant::now();
        (tokio::time::timeout(timeout, engine.write_behind.wait_for_queue()).await)
            .map_err(|_| "ERR TL.WAIT timed out before the queued writes had reached Postgres")?
            .map_err(|failure| failure.line())?;
        if !followed {
            return Ok(());
        }
        let left = timeout.saturating_sub(started.elapsed());
        let waited = tokio::time::timeout(left, engine.heartbeats.wait_for_changes()).await;
        waited.map_err(|_| "ERR TL.WAIT timed out before the follower had caught up".into())
    }
}
