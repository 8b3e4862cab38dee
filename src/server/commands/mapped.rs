//! Runs a command on keys that stand for rows, and its part for Redis if it names other keys too.

use super::{aside, plain, tracking};
use crate::mapping::group::AtomicGroup;
use crate::redis::commands::CommandInfo;
use crate::server::connection::{CommandResult, Relay, Session};
use crate::server::replies::write_reply;
use crate::server::routing::{Policy, Split};
use crate::server::shared::Shared;

pub async fn run(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    policy: &Policy,
    info: &CommandInfo,
    Split { mapped: command, plain }: Split,
) -> CommandResult {
    relay.drain(session).await?;
    let group = AtomicGroup::single(command);
    tracking::track_rows(&shared.engine, session, relay, &group).await?;
    let outcome =
        shared.engine.execute(policy.keys.schema.clone(), group, session.protocol()).await;
    let (reply, (command, join)) = match (outcome.into_only_reply(), plain) {
        (Ok(reply), Some(plain)) => (reply, plain),
        (reply, _) => {
            relay.reply(session, |out| write_reply(&reply, out));
            return Ok(());
        }
    };
    let rest = policy.keys.aside_command(info, command.args(), session.login.database);
    let answer = if rest.keys.is_empty() {
        plain::ask(shared, session, relay, command.args()).await?
    } else {
        tracking::track_aside(&shared.engine, session, relay, &rest).await?;
        Ok(aside::run_one(shared, session, &mut relay.redis, policy, &rest).await)
    };
    match answer {
        Ok(plain) => relay.reply(session, |out| join.write(&reply, &plain, out)),
        Err(error) => relay.reply(session, |out| out.error(&error.lost())),
    }
    Ok(())
}
