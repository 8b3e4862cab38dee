//! Queues a command in an open MULTI: here, in Redis, or in both.

use super::multi::{Multi, Queued, Writes};
use crate::mapping::group::WriteScope;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::{self, Args, parse_integer};
use crate::server::commands::intercept;
use crate::server::connection::{CommandResult, Expect, Handling, Relay, Session};
use crate::server::routing::{Policy, Split, errors};
use crate::server::shared::Shared;

/// `info` is `None` for a command that Redis is not known to have.
pub async fn queue_plain(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    multi: &mut Multi,
    policy: &Policy,
    info: Option<&CommandInfo>,
    args: Args<'_>,
) -> CommandResult {
    let role = info.map_or(Role::Plain, |info| info.role);
    if !multi.allows(role, args) {
        return Err(errors::NOT_IN_MULTI.into());
    }
    // A queued SELECT may yet bring a survey into the mapped database.
    let must_see_reply = role.changes_session_in_multi()
        || role.surveys_database()
        || intercept::applies(&shared.engine, &session.login, role);
    let queued =
        if must_see_reply { Queued::Intercepted(role, args.to_command()) } else { Queued::Plain };
    // Redis refuses a command with the wrong number of arguments, and says why.
    let runnable = info.filter(|info| info.arity_fits(args.len()) && !info.is_container());
    let plain = runnable.is_some_and(|info| {
        let command = policy.keys.aside_command(info, args, multi.database);
        info.writes && (command.has_plain_keys || command.keys.is_empty())
    });
    multi.admit(&shared.config, Writes { plain, ..Writes::default() }, args.bytes().len())?;
    queue_for_redis(session, relay, multi, policy, info, args, Answer::Relayed).await?;
    multi.push_plain(info, queued);

    // Redis says only at EXEC whether a SELECT succeeds, which is too late for the commands after it.
    let number = args.get(1).and_then(parse_integer).filter(|_| role == Role::Select);
    if let Some(database) = number.and_then(|number| u32::try_from(number).ok()) {
        match shared.has_database(&session.login, database).await {
            Ok(true) => multi.database = database,
            Ok(false) => {}
            Err(_) => multi.abort(),
        }
    }
    Ok(())
}

pub async fn queue_mapped(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    multi: &mut Multi,
    policy: &Policy,
    info: &CommandInfo,
    Split { mapped: command, plain }: Split,
) -> CommandResult {
    let write_scope = command.write_scope();
    let writes = Writes {
        rows: write_scope == WriteScope::Row,
        plain: plain.is_some() && write_scope > WriteScope::Nothing,
        aside: false,
    };
    multi.admit(&shared.config, writes, command.args().bytes().len())?;
    if let Some((command, _)) = &plain {
        let args = command.args();
        queue_for_redis(session, relay, multi, policy, Some(info), args, Answer::Dropped).await?;
    }
    multi.push_mapped(command, plain.map(|(_, join)| join));
    relay.reply(session, |out| out.simple("QUEUED"));
    Ok(())
}

/// What becomes of the QUEUED, or the error, that a command for Redis gets.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    Relayed,
    Dropped,
}

/// Sends a command to Redis's transaction, or holds it until EXEC.
async fn queue_for_redis(
    session: &Session,
    relay: &mut Relay,
    multi: &mut Multi,
    policy: &Policy,
    info: Option<&CommandInfo>,
    args: Args<'_>,
    answer: Answer,
) -> CommandResult {
    let is_held = multi.held.push(policy, info, args, multi.database);
    let has_aside_keys = multi.held.has_aside_keys();
    multi.writes.aside |= has_aside_keys && info.is_some_and(|info| info.writes);
    if is_held && has_aside_keys && relay.redis.in_multi {
        take_back_from_redis(session, relay, multi, policy.is_watching).await;
    }
    // With watches, commands are held in case a later one names an `aside` key: Redis could not
    // take them back without forgetting the watches.
    if is_held && (has_aside_keys || policy.is_watching && !relay.redis.in_multi) {
        if answer == Answer::Relayed {
            relay.reply(session, |out| out.simple("QUEUED"));
        }
        return Ok(());
    }
    if has_aside_keys {
        multi.abort();
    }
    let is_first = !relay.redis.in_multi;
    let dedicated = relay.open_dedicated(session).await.map_err(|error| error.unsent())?;
    if is_first {
        multi.begin_on(dedicated, usize::from(is_held));
    }
    let muted = session.is_muted() || answer == Answer::Dropped;
    let handling = Handling { muted, queued: true, ..Handling::default() };
    dedicated.send(args.bytes(), Expect::Reply(handling));
    relay.redis.in_multi = true;
    Ok(())
}

/// Discards what Redis has queued, since the checks of `aside` keys must come before it.
async fn take_back_from_redis(
    session: &Session,
    relay: &mut Relay,
    multi: &mut Multi,
    is_watching: bool,
) {
    let is_intact = relay.drain(session).await.is_ok();
    let Some(dedicated) = relay.redis.dedicated_mut() else { return };
    if !is_intact || dedicated.queue_failed() || is_watching || !multi.held.is_complete() {
        multi.abort();
    }
    dedicated.send(&resp::command(&["DISCARD"]), Expect::MUTED);
    relay.redis.in_multi = false;
}
