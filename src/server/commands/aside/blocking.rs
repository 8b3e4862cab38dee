//! Blocking commands on `aside` keys. They cannot run in a transaction with the proxy's checks as
//! other commands do, since there they would return at once.

use std::time::Instant;

use bytes::Bytes;

use super::connection::runner_session;
use super::execute;
use crate::engine::aside::AsideCommand;
use crate::failure::Failure;
use crate::resp::{self, Args, Frame};
use crate::server::commands::plain;
use crate::server::connection::{CommandResult, Hangup, Relay, Session};
use crate::server::routing::Policy;
use crate::server::shared::Shared;

pub async fn run(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    policy: &Policy,
    command: &AsideCommand<'_>,
) -> CommandResult {
    let stores_aside_key = command.info.properties.is_blocking_move
        && command.keys.iter().any(|key| key.position == 2);
    if stores_aside_key {
        let reply = move_when_ready(shared, session, relay, policy, command).await?;
        relay.reply(session, |out| out.raw(&reply));
        return Ok(());
    }
    // The others only take elements. Redis wakes them once a writer's transaction has ended, so
    // they find only what its checks let stand.
    let state = runner_session(&shared.engine.backends.endpoint, &session.login, policy, &[]);
    let runner = shared.engine.aside.runner(&session.misses, state);
    runner.check_before_blocking(command).await.map_err(|failure| failure.line())?;
    plain::run(shared, session, relay, policy, command.info, command.args()).await
}

/// The move stores, so it must run with the checks, where it cannot block. Between attempts, the
/// client waits for an element by moving one from the source to where it already is.
async fn move_when_ready(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    policy: &Policy,
    command: &AsideCommand<'_>,
) -> Result<Bytes, Hangup> {
    let started = Instant::now();
    loop {
        let redis = &mut relay.redis;
        let reply = execute::run_one(shared, session, redis, policy, command).await;
        if Frame::parse(&reply) != Ok(Frame::Nil) {
            return Ok(reply);
        }
        let wait = wait_for_element(command.args(), started);
        match relay.ask_blocking(session, &wait).await? {
            Ok(reply) if reply.starts_with(b"$") && Frame::parse(&reply) != Ok(Frame::Nil) => {}
            Ok(timed_out) => return Ok(timed_out),
            Err(error) => return Ok(Failure::unsent(error).encode()),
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
