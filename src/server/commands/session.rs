//! Commands that change a connection's state. Redis runs each on the dedicated connection, and the
//! proxy mirrors what it did. While Redis is down, the last known rules decide.

use crate::redis::commands::{CommandInfo, Role};
use crate::redis::rules::Rules;
use crate::redis::{Login, RedisError};
use crate::resp::{self, Args, Frame, Protocol, Writer, parse_integer};
use crate::server::connection::{Hangup, RedisConnections, Relay, Session};
use crate::server::routing::{Policy, errors};
use crate::server::shared::Shared;

/// Runs and answers the command, and returns whether it was accepted.
pub async fn change(
    shared: &Shared,
    session: &mut Session,
    relay: &mut Relay,
    policy: &Policy,
    info: &CommandInfo,
    args: Args<'_>,
) -> Result<bool, Hangup> {
    relay.drain(session).await?;
    // Redis keeps replying and the proxy drops the replies, so that they can still be counted.
    let silences = info.role == Role::ClientReply
        && args.len() == 3
        && (args.is(2, "off") || args.is(2, "skip"));
    let replacement = silences.then(|| resp::command(&["CLIENT", "REPLY", "ON"]));
    let config = &shared.config.redis;
    let known_down =
        !policy.keys.schema.routes.is_empty() && shared.engine.backends.trust.links().is_err();
    let patience = if known_down { config.timeout } else { config.command_timeout };
    let was_in_use = relay.redis.dedicated().is_some_and(|dedicated| dedicated.in_use);
    let ask = relay.ask(session, replacement.as_deref().unwrap_or(args.bytes()));
    let answer = match tokio::time::timeout(patience, ask).await {
        Ok(answer) => answer?,
        Err(_) => {
            let error = RedisError::unavailable(format!("no answer in {patience:?}"));
            relay.lose_dedicated(session, &error)?;
            Err(error)
        }
    };
    let reply = match (answer, &policy.rules) {
        (Ok(reply), _) => reply,
        (Err(error), Some(rules)) => {
            let mapped_database = policy.keys.mapped_database;
            answer_without_redis(session, rules, mapped_database, info.role, args, &error).into()
        }
        (Err(_), None) => return Err(Hangup),
    };
    // These commands count as part of the handshake.
    if let Some(dedicated) = relay.redis.dedicated_mut() {
        dedicated.in_use = was_in_use;
    }
    let was_authenticated = session.authenticated;
    let before = session.login.clone();
    mirror(shared, session, &mut relay.redis, info.role, args, &reply).await;
    let is_same_user =
        session.login.username == before.username && session.login.password == before.password;
    if session.authenticated && !(was_authenticated && is_same_user) {
        confirm_login(shared, &session.login).await?;
    }
    let accepted = reply[0] != b'-';
    if !silences || !accepted {
        relay.reply(session, |out| out.raw(&reply));
    }
    Ok(accepted)
}

/// The proxy serves rows on the strength of this login, so a reply that seemed to accept it is not
/// enough. Either the known rules accept it too, or a fresh connection must.
async fn confirm_login(shared: &Shared, login: &Login) -> Result<(), Hangup> {
    if shared.is_known_login(login) {
        return Ok(());
    }
    let login = Login { database: 0, ..login.clone() };
    shared.engine.backends.endpoint.connect(&login).await.map(drop).map_err(|_| Hangup)
}

/// Records what a command did to the dedicated connection.
pub async fn mirror(
    shared: &Shared,
    session: &mut Session,
    redis: &mut RedisConnections,
    role: Role,
    args: Args<'_>,
    reply: &[u8],
) {
    if reply[0] == b'-' {
        return;
    }
    let before = session.login.clone();
    match role {
        Role::Auth | Role::Hello => {
            session.login = session.login.after(role, args);
            session.authenticated = true;
            // Without a dedicated connection, the reply was the proxy's own.
            if redis.dedicated().is_some() {
                if role == Role::Hello && (2..args.len()).any(|at| args.is(at, "setname")) {
                    redis.pin();
                }
                if !shared.is_known_login(&session.login) {
                    let _ = shared.rules.refresh(false).await;
                }
            }
        }
        Role::Select => session.login = session.login.after(role, args),
        Role::Reset => {
            session.reset();
            if let Some(dedicated) = redis.dedicated_mut() {
                dedicated.note_reset();
            }
        }
        Role::ClientReply => session.set_reply_mode(args),
        Role::ClientTracking => {
            session.tracking = args.is(2, "on");
            redis.pin();
        }
        Role::Monitor => {
            if let Some(dedicated) = redis.dedicated_mut() {
                dedicated.note_monitoring();
            }
            redis.pin();
        }
        Role::Subscribe | Role::Unsubscribe => {
            if let Some(dedicated) = redis.dedicated_mut() {
                dedicated.note_confirmation(reply);
            }
            redis.pin();
        }
        Role::ClientInfoSetter => redis.remember_greeting(args),
        Role::Client => redis.pin(),
        _ => {}
    }
    if session.login != before {
        redis.release_shared_connection();
    }
}

/// Lets a client connect while Redis is down, so that it can still read mapped keys.
fn answer_without_redis(
    session: &Session,
    rules: &Rules,
    mapped_database: u32,
    role: Role,
    args: Args,
    error: &RedisError,
) -> Vec<u8> {
    let login = session.login.after(role, args);
    let logs_in = role == Role::Auth || (2..args.len()).any(|at| args.is(at, "auth"));
    let knows_protocol = args.get(1).is_none_or(|version| version == b"2" || version == b"3");
    let mut reply = Vec::new();
    let mut out = Writer::new(&mut reply, login.protocol);
    match role {
        _ if matches!(error, RedisError::Refused(_)) => out.error(&error.unsent()),
        Role::Auth | Role::Hello if logs_in && !rules.accepts(&login) => {
            out.error("WRONGPASS invalid username-password pair or user is disabled.");
        }
        Role::Hello if !logs_in && !session.authenticated => out.error(errors::NO_AUTH),
        Role::Hello if knows_protocol => write_hello(&rules.hello, &mut out),
        Role::Auth | Role::ClientInfoSetter => out.ok(),
        Role::Select if args.get(1).and_then(parse_integer) == Some(mapped_database.into()) => {
            out.ok()
        }
        Role::Reset => out.simple("RESET"),
        _ => out.error(&error.unsent()),
    }
    reply
}

fn write_hello(known: &Frame, out: &mut Writer) {
    out.map(known.items().len() / 2);
    for pair in known.items().chunks_exact(2) {
        out.bulk(pair[0].bytes().map_or(&[], |name| name));
        match (pair[0].text(), &pair[1]) {
            (Some("proto"), _) => {
                out.integer(if out.protocol() == Protocol::Resp3 { 3 } else { 2 })
            }
            (Some("id"), _) => out.integer(0),
            (_, Frame::String(value)) => out.bulk(value),
            _ => out.array(0),
        }
    }
}
