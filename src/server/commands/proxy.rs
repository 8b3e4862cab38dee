//! The proxy's own commands: TL.WAIT, TL.EVICT, TL.EXPLAIN and TL.INFO.

use std::time::Duration;

use crate::config::Source;
use crate::engine::Engine;
use crate::mapping::claim::Claim;
use crate::mapping::map::Key;
use crate::resp::{Args, parse_integer};
use crate::server::connection::{CommandResult, Relay, Session};
use crate::server::routing::{KeyLookup, Policy, errors};
use crate::server::shared::Shared;
use crate::server::status;

pub fn is_proxy_command(args: Args) -> bool {
    args[0].len() > 3 && args[0][..3].eq_ignore_ascii_case(b"tl.")
}

pub async fn run(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    policy: &Policy,
    in_multi: bool,
    args: Args<'_>,
) -> CommandResult {
    relay.drain(session).await?;
    if !session.authenticated {
        return Err(errors::NO_AUTH.into());
    }
    if in_multi {
        return Err(errors::NOT_IN_MULTI.into());
    }
    let name = errors::printable_name(args).to_lowercase();
    match (name.as_str(), args.len()) {
        ("tl.wait", 1 | 2) => {
            let timeout_ms = args.get(1).map_or(Some(0), parse_integer);
            let timeout_ms = timeout_ms.and_then(|ms| u64::try_from(ms).ok());
            let timeout_ms = timeout_ms.ok_or("ERR timeout is not an integer or out of range")?;
            wait(shared, policy, timeout_ms).await?;
            relay.reply(session, |out| out.ok());
        }
        ("tl.evict", 2..) => {
            let evicted = evict(&shared.engine, policy, args).await?;
            relay.reply(session, |out| out.integer(evicted));
        }
        ("tl.explain", 2) => {
            let text = explain(&shared.engine, policy, &args[1]).await?;
            relay.reply(session, |out| out.text(&text));
        }
        ("tl.info", 1) => {
            policy.authorise_as(&[b"INFO"])?;
            relay.reply(session, |out| out.text(&status::info(shared)));
        }
        ("tl.wait" | "tl.evict" | "tl.explain" | "tl.info", _) => {
            return Err(errors::wrong_arity(&name).into());
        }
        _ => {
            let known = "TL.WAIT, TL.EVICT, TL.EXPLAIN and TL.INFO";
            return Err(format!("ERR unknown command '{name}'; the proxy has {known}").into());
        }
    }
    Ok(())
}

async fn evict(engine: &Engine, policy: &Policy, args: Args<'_>) -> Result<i64, String> {
    let names: Vec<_> = args.iter().skip(1).collect();
    policy.authorise_as(&[&[&b"DEL"[..]], &names[..]].concat())?;
    if let Some(claim) = names.iter().find_map(|name| other_claim(&policy.keys, name)) {
        return Err(errors::lacks_map(claim));
    }
    let mut keys = Vec::new();
    for name in names {
        keys.extend(mapped_key(&policy.keys, name)?);
    }
    if keys.is_empty() {
        return Ok(0);
    }
    engine.evictor.evict(&keys).await.map_err(|failure| failure.line())
}

async fn explain(engine: &Engine, policy: &Policy, name: &[u8]) -> Result<String, String> {
    let key = mapped_key(&policy.keys, name)?;
    let is_hash = key.as_ref().is_some_and(|key| key.map.is_hash());
    policy.authorise_as(&[if is_hash { b"HGETALL" } else { b"GET" }, name])?;
    Ok(match key {
        Some(key) => engine.explain(&key).await,
        None if let Some(claim) = other_claim(&policy.keys, name) => format!(
            "map:none; other proxies have claimed the key for '{}', so writes to it are refused \
             here\r\n",
            claim.key
        ),
        None => "map:none; the key is unmapped and goes straight to Redis\r\n".into(),
    })
}

fn mapped_key(lookup: &KeyLookup, name: &[u8]) -> Result<Option<Key>, String> {
    if lookup.maps_apply { lookup.key(name) } else { Ok(None) }
}

/// The claim of a map that only other proxies have, under which the key stands for a row.
fn other_claim<'a>(lookup: &'a KeyLookup, name: &[u8]) -> Option<&'a Claim> {
    let claims = lookup.other_claims.as_ref().filter(|_| lookup.maps_apply)?;
    claims.on_row(name, &lookup.schema)
}

/// A timeout of 0 is none. Once the queue is drained, the wait never exceeds `max_staleness`.
async fn wait(shared: &Shared, policy: &Policy, timeout_ms: u64) -> Result<(), String> {
    if policy.user.is_none() {
        policy.authorise_as(&[b"PING"])?;
    }
    let engine = &shared.engine;
    let followed = shared.config.changes.source == Source::Wal;
    if !followed && !engine.backends.config.get().queues_writes() {
        return Err(
            "ERR TL.WAIT needs source = \"wal\"; with \"proxy-only\", SQL writes are not followed"
                .into(),
        );
    }
    // Other proxies may cache what this one does not.
    if policy.keys.schema.routes.is_empty() && policy.keys.other_claims.is_none() {
        return Ok(());
    }
    let timeout = if timeout_ms == 0 { Duration::MAX } else { Duration::from_millis(timeout_ms) };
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
