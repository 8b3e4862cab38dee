//! CLIENT TRACKING of mapped keys. Redis tracks the keys that a connection reads, so each read that
//! the proxy answers is also sent on the client's dedicated connection, and that reply is dropped.

use crate::copies::local_reads::Lease;
use crate::engine::Engine;
use crate::engine::aside::AsideCommand;
use crate::mapping::group::{AtomicGroup, WriteScope};
use crate::mapping::map::Key;
use crate::redis::commands::Role;
use crate::server::connection::{DedicatedConnection, Expect, Hangup, Relay, Session};

/// Has Redis track the keys that `group` is about to read.
pub async fn track_rows(
    engine: &Engine,
    session: &Session,
    relay: &mut Relay,
    group: &AtomicGroup,
) -> Result<(), Hangup> {
    if !session.tracking {
        return Ok(());
    }
    let reads: Vec<_> = group
        .commands
        .iter()
        .filter(|command| command.write_scope() == WriteScope::Nothing)
        .collect();
    let Some((last, earlier)) = reads.split_last() else { return Ok(()) };
    // Cache the rows first. Storing them later would invalidate the very read that loaded them.
    let rows: Vec<_> = reads.iter().flat_map(|command| &command.keys).map(Into::into).collect();
    engine.read(&rows, &[], Lease::Used, &session.misses).await;
    // All in one write, so that no invalidation comes between them and overtakes the reply.
    if let Some(dedicated) = relay.redis.dedicated_mut() {
        for command in earlier {
            repeat_caching(session, dedicated);
            dedicated.send(command.args().bytes(), Expect::MUTED);
        }
        repeat_caching(session, dedicated);
    }
    let _ = relay.ask(session, last.args().bytes()).await?;
    for command in reads {
        let args = command.args();
        for (key, position) in command.keys.iter().zip(command.op.key_positions(args.len())) {
            engine.tracking.track(key, &args[position]);
        }
    }
    Ok(())
}

/// Has Redis track the `aside` keys that `read` is about to read over another connection.
pub async fn track_aside(
    engine: &Engine,
    session: &Session,
    relay: &mut Relay,
    read: &AsideCommand<'_>,
) -> Result<(), Hangup> {
    if !session.tracking || !read.info.read_only || read.info.role == Role::Script {
        return Ok(());
    }
    if let Some(dedicated) = relay.redis.dedicated_mut() {
        repeat_caching(session, dedicated);
    }
    let _ = relay.ask(session, read.as_sent().bytes()).await?;
    for key in &read.keys {
        if let Ok(map) = &key.route.map {
            let spelling = &read.as_sent()[key.position];
            engine.tracking.track(&Key { map: map.clone(), name: key.name.clone() }, spelling);
        }
    }
    Ok(())
}

/// Redis applies a CLIENT CACHING to the next command only.
fn repeat_caching(session: &Session, dedicated: &mut DedicatedConnection) {
    if let Some(caching) = &session.caching {
        dedicated.send(caching.args().bytes(), Expect::MUTED);
    }
}
