//! Checks that a command may run, and chooses the module that runs it.

use super::transaction::{self, Transaction};
use super::{aside, flush, mapped, plain, proxy, session, subscribe, tunnel, unnamed_keys, wait};
use crate::redis::Endpoint;
use crate::redis::commands::{CommandInfo, PauseChange, Role};
use crate::resp::{Args, Command, Protocol, parse_integer};
use crate::server::connection::{CommandError, CommandResult, Hangup, Relay, Session};
use crate::server::routing::{Policy, Target, errors};
use crate::server::shared::Shared;

pub async fn dispatch(
    shared: &Shared,
    session: &mut Session,
    relay: &mut Relay,
    transaction: &mut Transaction,
    policy: &Policy,
    args: Args<'_>,
) -> Result<(), Hangup> {
    session.begin_command();
    let info = policy.find(args);
    let outcome = match info {
        Some(info) => run_known(shared, session, relay, transaction, policy, info, args).await,
        None => run_unknown(shared, session, relay, transaction, policy, args).await,
    };
    match outcome {
        Ok(()) => {}
        Err(CommandError::Refused(error)) => {
            transaction.abort();
            relay.reply(session, |out| out.error(&error));
        }
        Err(CommandError::Hangup) => return Err(Hangup),
    }
    session.end_command();
    if !transaction.is_open() && info.is_none_or(|info| info.role != Role::ClientCaching) {
        session.caching = None;
    }
    Ok(())
}

/// Runs a command that is not in Redis's command table.
async fn run_unknown(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    transaction: &mut Transaction,
    policy: &Policy,
    args: Args<'_>,
) -> CommandResult {
    if policy.rules.is_none() {
        return Err("ERR Redis has not been reached yet".into());
    }
    // What a browser sends when a web page aims it at this port. Redis hangs up too.
    if args.is(0, "post") || args.is(0, "host:") {
        return Err(CommandError::Hangup);
    }
    if proxy::is_proxy_command(args) {
        return proxy::run(shared, session, relay, policy, transaction.is_open(), args).await;
    }
    // A module loaded since the command table was read may have added it.
    if policy.keys.may_name_mapped_key(args) {
        let name = errors::printable_name(args);
        let error = format!("ERR unknown command '{name}', which has no meaning on a mapped key");
        return Err(error.into());
    }
    match transaction.multi() {
        Some(multi) => {
            transaction::queue_plain(shared, session, relay, multi, policy, None, args).await
        }
        None => relay.forward(session, args, false).await,
    }
}

async fn run_known(
    shared: &Shared,
    session: &mut Session,
    relay: &mut Relay,
    transaction: &mut Transaction,
    policy: &Policy,
    info: &CommandInfo,
    args: Args<'_>,
) -> CommandResult {
    // Redis reports a wrong number of arguments before any other fault.
    let arity_fits = info.arity_fits(args.len());
    match info.role {
        Role::Quit => {
            relay.drain(session).await?;
            relay.reply(session, |out| out.ok());
            return Err(CommandError::Hangup);
        }
        Role::Reset if arity_fits => {
            if session::change(shared, session, relay, policy, info, args).await? {
                transaction.forget(&mut relay.redis);
            }
            return Ok(());
        }
        _ if arity_fits => check_state(session, relay, info)?,
        _ => {}
    }
    let endpoint = &shared.engine.backends.endpoint;
    match info.role {
        Role::Multi | Role::Exec | Role::Discard | Role::Watch => {
            return transaction::run(shared, session, relay, transaction, policy, info, args).await;
        }
        Role::Sort | Role::SwapDb if arity_fits => {
            relay.drain(session).await?;
            if let Some(error) = unnamed_keys::refusal(endpoint, policy, info, args).await {
                return Err(error.into());
            }
        }
        Role::Client if info.admin && arity_fits => note_pause(endpoint, policy, info, args),
        _ => {}
    }

    let target = Target::of(policy, info, args, shared.config.allow_non_atomic_multi)?;
    let replacement = match target {
        Target::Plain if arity_fits => {
            flush::replacement(&shared.engine, policy, info, args).await?
        }
        _ => None,
    };
    let args = replacement.as_ref().map_or(args, Command::args);
    match (target, transaction.multi()) {
        (Target::Mapped(split), Some(multi)) => {
            transaction::queue_mapped(shared, session, relay, multi, policy, info, split).await
        }
        (Target::Plain | Target::Aside, Some(multi)) => {
            transaction::queue_plain(shared, session, relay, multi, policy, Some(info), args).await
        }
        (Target::Mapped(split), None) => {
            mapped::run(shared, session, relay, policy, info, split).await
        }
        (Target::Aside, None) => aside::run(shared, session, relay, policy, info, args).await,
        (Target::Plain, None) => {
            run_plain(shared, session, relay, transaction, policy, info, args).await
        }
    }
}

/// Refuses what Redis would refuse from a client that is subscribed, or not logged in.
fn check_state(session: &Session, relay: &Relay, info: &CommandInfo) -> CommandResult {
    let only_subscribes = session.protocol() == Protocol::Resp2 && relay.redis.is_subscribed();
    if only_subscribes && !info.properties.runs_while_subscribed {
        return Err(CommandError::Refused(format!(
            "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / \
             RESET are allowed in this context",
            info.name
        )));
    }
    if !session.authenticated && !info.no_auth {
        return Err(errors::NO_AUTH.into());
    }
    Ok(())
}

/// Notes a CLIENT PAUSE before Redis hears of it, so that no write slips onto a shared connection.
fn note_pause(endpoint: &Endpoint, policy: &Policy, info: &CommandInfo, args: Args) {
    if policy.authorise(info, args).is_err() {
        return;
    }
    let length_ms = args.get(2).and_then(parse_integer).and_then(|ms| u64::try_from(ms).ok());
    match (info.properties.pause, length_ms) {
        (Some(PauseChange::Begin), Some(length_ms)) => endpoint.pause.begin(length_ms),
        (Some(PauseChange::End), _) => endpoint.pause.end(),
        _ => {}
    }
}

/// Runs a command that names no mapped key, outside a MULTI.
async fn run_plain(
    shared: &Shared,
    session: &mut Session,
    relay: &mut Relay,
    transaction: &mut Transaction,
    policy: &Policy,
    info: &CommandInfo,
    args: Args<'_>,
) -> CommandResult {
    use Role::*;
    match info.role {
        Auth | Hello | Select | ClientInfoSetter | ClientReply | ClientTracking | Monitor => {
            session::change(shared, session, relay, policy, info, args).await?;
            return Ok(());
        }
        Subscribe | Unsubscribe => return subscribe::run(session, relay, info, args).await,
        Replicate => return tunnel::run(&shared.shutdown, session, relay, args).await,
        Wait => return wait::run(shared, session, relay, policy, info, args).await,
        Unwatch => transaction.forget_watches(),
        ClientCaching => session.caching = Some(Box::new(args.to_command())),
        // Redis never answers these, and ignores them from any client but a replica.
        Client if info.is_replica_ack(args) => return Ok(()),
        _ => {}
    }
    plain::run(shared, session, relay, policy, info, args).await
}
