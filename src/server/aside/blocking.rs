//! Blocking commands on `aside` keys. Inside a transaction they would return at once.

use std::slice;
use std::time::Instant;

use bytes::Bytes;

use super::connection::session;
use crate::engine::aside::AsideCommand;
use crate::resp;
use crate::resp::{Args, Frame};
use crate::server::client::{Client, Hangup};
use crate::server::mapped::Context;
use crate::server::own::{Expect, Handling};

impl Client {
    pub(super) async fn run_blocking_aside(
        &mut self,
        context: &Context,
        command: AsideCommand<'_>,
    ) -> Result<(), Hangup> {
        let is_move = matches!(command.info.name.as_str(), "blmove" | "brpoplpush");
        if is_move && command.keys.iter().any(|key| key.position == 2) {
            let reply = self.move_when_ready(context, &command).await?;
            self.reply(|writer| writer.raw(&reply));
            return Ok(());
        }
        // The others only take. Redis wakes them after a transaction, so they find only what was kept.
        let shared = self.shared.clone();
        let runner = shared.engine.aside.runner(&self.misses, session(self, context, &[]));
        match runner.check_before_blocking(&command).await {
            Ok(()) => return self.run_plain(context, command.info, command.args()).await,
            Err(failure) => self.reply(|writer| writer.error(&failure.line())),
        }
        Ok(())
    }

    /// The move stores, so it must be checked. Between attempts, the client blocks on moving the
    /// source's element to where it already is.
    async fn move_when_ready(
        &mut self,
        context: &Context,
        command: &AsideCommand<'_>,
    ) -> Result<Bytes, Hangup> {
        let started = Instant::now();
        loop {
            let reply = self.run_aside(context, slice::from_ref(command)).await.swap_remove(0);
            if Frame::parse(&reply) != Ok(Frame::Nil) {
                return Ok(reply);
            }
            let handling = Handling { captured: true, blocking: true, ..Handling::default() };
            let wait = wait_for_element(command.args(), started);
            match self.ask_own_as(&wait, Expect::Reply(handling)).await? {
                Ok(reply) if reply.starts_with(b"$") && Frame::parse(&reply) != Ok(Frame::Nil) => {}
                Ok(timed_out) => return Ok(timed_out),
                Err(error) => return Ok(crate::failure::Failure::unsent(error).encode()),
            }
        }
    }
}

/// Redis has accepted the timeout, which is the last argument.
fn wait_for_element(args: Args, started: Instant) -> Vec<u8> {
    let timeout = str::from_utf8(&args[args.len() - 1]).ok().and_then(|text| text.parse().ok());
    let left = match timeout.unwrap_or(0.0f64) {
        0.0 => 0.0,
        seconds => (seconds - started.elapsed().as_secs_f64()).max(0.002),
    };
    let source = &args[1];
    resp::command(&[b"BLMOVE", source, source, b"LEFT", b"LEFT", left.to_string().as_bytes()])
}
