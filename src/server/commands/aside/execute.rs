//! Hands commands on `aside` keys to the `aside` runner, with a connection to send them on.

use std::slice;

use bytes::Bytes;
use futures_util::future::join_all;

use super::connection::{DedicatedCarrier, PooledConnection, runner_session};
use super::slots;
use crate::engine::aside::AsideCommand;
use crate::failure::Failure;
use crate::server::connection::{Hangup, RedisConnections, Relay, Session};
use crate::server::routing::Policy;
use crate::server::shared::Shared;

/// Runs commands of a pipeline, and returns the replies to the first few: at least one.
pub async fn run_pipeline(
    shared: &Shared,
    session: &Session,
    redis: &mut RedisConnections,
    policy: &Policy,
    commands: &[AsideCommand<'_>],
) -> Vec<Bytes> {
    if !commands.iter().all(|command| policy.may_renew_locally(command.info)) {
        return send(shared, session, redis, policy, commands).await;
    }
    let reading: Vec<_> = commands
        .iter()
        .map(|getex| shared.engine.aside.getex(&session.misses, getex, session.protocol()))
        .collect();
    let mut replies = Vec::new();
    for (getex, reply) in commands.chunks(1).zip(join_all(reading).await) {
        match reply {
            Some(reply) => replies.push(reply),
            None => replies.extend(send(shared, session, redis, policy, getex).await),
        }
    }
    replies
}

pub async fn run_one(
    shared: &Shared,
    session: &Session,
    redis: &mut RedisConnections,
    policy: &Policy,
    command: &AsideCommand<'_>,
) -> Bytes {
    run_pipeline(shared, session, redis, policy, slice::from_ref(command)).await.swap_remove(0)
}

async fn send(
    shared: &Shared,
    session: &Session,
    redis: &mut RedisConnections,
    policy: &Policy,
    commands: &[AsideCommand<'_>],
) -> Vec<Bytes> {
    // The nodes of a Cluster would take several commands in another order.
    let on_cluster = shared.engine.backends.endpoint.cluster.is_some();
    let commands = if on_cluster { &commands[..1] } else { commands };
    let connection =
        match PooledConnection::choose(shared, &session.login, redis, policy, commands).await {
            Ok(connection) => connection,
            Err(failure) => return vec![failure.encode()],
        };
    let runner = shared.engine.aside.runner(&session.misses, connection.session.clone());
    let replies = if on_cluster {
        vec![slots::run_command(&runner, connection.link(), &policy.keys, &commands[0]).await]
    } else {
        runner.run_pipeline(connection.link(), commands).await
    };
    connection.give_back(&shared.connections);
    replies
}

/// Runs the part of a client's transaction that is Redis's, after which the database `ends_in` is
/// selected. `None` if a watch has failed.
pub async fn run_transaction(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    policy: &Policy,
    commands: &[AsideCommand<'_>],
    ends_in: u32,
) -> Result<Result<Option<Vec<Bytes>>, Failure>, Hangup> {
    let endpoint = &shared.engine.backends.endpoint;
    let needs_dedicated = policy.is_watching
        || session.tracking
        || !commands.iter().all(|command| command.info.is_stateless_in_multi());
    if needs_dedicated {
        let mut state = runner_session(endpoint, &session.login, policy, commands);
        state.ends_in = ends_in;
        let runner = shared.engine.aside.runner(&session.misses, state);
        let mut carrier = DedicatedCarrier::new(endpoint, session, relay, policy);
        let replies = runner.run_transaction(&mut carrier, commands).await;
        return carrier.finish().map(|()| replies);
    }
    let redis = &mut relay.redis;
    let connection =
        match PooledConnection::choose(shared, &session.login, redis, policy, commands).await {
            Ok(connection) => connection,
            Err(failure) => return Ok(Err(failure)),
        };
    let runner = shared.engine.aside.runner(&session.misses, connection.session.clone());
    let replies = match endpoint.cluster {
        Some(_) => slots::run_transaction(&runner, connection.link(), &policy.keys, commands).await,
        None => runner.run_transaction(&mut connection.link(), commands).await,
    };
    connection.give_back(&shared.connections);
    Ok(replies)
}
