//! A command on `aside` keys that runs by itself, outside any run or transaction.

use std::slice;

use super::{blocking, execute};
use crate::redis::commands::CommandInfo;
use crate::resp::Args;
use crate::server::commands::tracking;
use crate::server::connection::{CommandResult, Relay, Session};
use crate::server::routing::Policy;
use crate::server::shared::Shared;

pub async fn run(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    policy: &Policy,
    info: &CommandInfo,
    args: Args<'_>,
) -> CommandResult {
    let command = policy.keys.aside_command(info, args, session.login.database);
    relay.drain(session).await?;
    if info.blocking {
        return blocking::run(shared, session, relay, policy, &command).await;
    }
    tracking::track_aside(&shared.engine, session, relay, &command).await?;
    let commands = slice::from_ref(&command);
    let replies = execute::run_pipeline(shared, session, &mut relay.redis, policy, commands).await;
    relay.reply(session, |out| out.raw(&replies.concat()));
    Ok(())
}
