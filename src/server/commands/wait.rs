//! WAIT covers only the writes of its own connection, and a client's may have gone over a shared
//! one. So a PUBLISH goes first: it is replicated after those writes, and WAIT then covers them too.

use super::plain;
use crate::redis::Login;
use crate::redis::commands::CommandInfo;
use crate::resp::{self, Args};
use crate::server::connection::{CommandResult, DedicatedConnection, Expect, Relay, Session};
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
    if relay.redis.holds_shared_connection() || !relay.redis.is_pinned() {
        let channel = format!("{}wait", shared.engine.backends.names.prefix);
        let publish = resp::command(&["PUBLISH", &channel, ""]);
        let published = relay.ask(session, &publish).await?.is_ok_and(|reply| reply[0] != b'-');
        if !published {
            policy.authorise(info, args)?;
            return wait_as_proxy(shared, session, relay, &publish, args).await;
        }
        relay.redis.release_shared_connection();
    }
    plain::run(shared, session, relay, policy, info, args).await
}

/// For a user who may not publish, both commands go over a connection with the proxy's login.
async fn wait_as_proxy(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    publish: &[u8],
    wait: Args<'_>,
) -> CommandResult {
    let endpoint = &shared.engine.backends.endpoint;
    let login = Login { protocol: session.protocol(), ..endpoint.own_login.clone() };
    let connection =
        endpoint.connect(&login).await.map_err(|error| format!("ERR Redis: {error}"))?;
    let mut as_proxy = Box::new(DedicatedConnection::new(connection, None));
    as_proxy.send(publish, Expect::MUTED);
    let as_client = relay.redis.replace_dedicated(Some(as_proxy));
    let sent = relay.forward(session, wait, true).await;
    let answered = relay.drain(session).await;
    relay.redis.replace_dedicated(as_client);
    answered?;
    sent
}
