//! Sends Redis a command that names no mapped key, on the connection that suits it.

use bytes::Bytes;

use super::intercept;
use crate::redis::RedisError;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::Args;
use crate::server::connection::{CommandResult, Hangup, Relay, Session};
use crate::server::routing::{MAX_SHARED_COMMAND, Policy};
use crate::server::shared::Shared;

pub async fn run(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    policy: &Policy,
    info: &CommandInfo,
    args: Args<'_>,
) -> CommandResult {
    let shares = info.can_share_connection_alone()
        && !relay.redis.is_pinned()
        && !policy.paused
        && args.bytes().len() <= MAX_SHARED_COMMAND;
    let must_see_reply = || {
        info.properties.changes_rules
            || intercept::applies(&shared.engine, &session.login, info.role)
    };
    if !shares && !must_see_reply() {
        let blocking = info.blocking || info.role == Role::Wait;
        relay.forward(session, args, blocking).await?;
        if blocking || matches!(info.role, Role::Client | Role::ClientCaching) {
            relay.redis.pin();
        }
        return Ok(());
    }
    let answer = if shares {
        ask(shared, session, relay, args).await?
    } else {
        relay.ask(session, args.bytes()).await?
    };
    let answer = match answer {
        Ok(reply) => {
            Ok(intercept::reply(&shared.engine, &session.login, info.role, &reply, false).await)
        }
        Err(error) => Err(error.lost()),
    };
    if info.properties.changes_rules {
        let _ = shared.rules.refresh(info.properties.adds_commands).await;
    }
    match answer {
        Ok(reply) => relay.reply(session, |out| out.raw(&reply)),
        Err(error) => relay.reply(session, |out| out.error(&error)),
    }
    Ok(())
}

/// Sends a command that could share a connection, and returns its reply.
pub async fn ask(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    args: Args<'_>,
) -> Result<Result<Bytes, RedisError>, Hangup> {
    relay.drain(session).await?;
    if relay.redis.is_pinned() || !session.authenticated || args.bytes().len() > MAX_SHARED_COMMAND
    {
        return relay.ask(session, args.bytes()).await;
    }
    Ok(match relay.redis.shared_connection(&shared.connections, &session.login).await {
        Ok(link) => link.send([args.bytes()]).await,
        Err(error) => Err(error),
    })
}
