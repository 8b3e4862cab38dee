//! Which connection carries a client's commands on `aside` keys, and under whose login.
//!
//! The checks need the proxy's own keys, which a restricted user may not touch. Such a user's
//! commands travel under the proxy's login, once the proxy has applied the user's rules to them.
//! Where only Redis can apply those, as inside a script, the transaction logs the user in for them.

use std::sync::Arc;

use bytes::Bytes;

use crate::engine::aside::{self, AsideCommand, Carrier, Encoded};
use crate::failure::Failure;
use crate::redis::{Endpoint, Link, Login, RedisError, SharedConnections};
use crate::resp::{self, elements};
use crate::server::connection::{Expect, Hangup, RedisConnections, Relay, Session};
use crate::server::routing::{MAX_SHARED_COMMAND, Policy};
use crate::server::shared::Shared;

/// A shared or a borrowed connection, for commands that need none of the client's state.
pub struct PooledConnection {
    link: PooledLink,
    pub session: aside::Session,
}

enum PooledLink {
    Shared(Arc<Link>),
    Borrowed(Link, Login),
}

impl PooledConnection {
    pub async fn choose(
        shared: &Shared,
        login: &Login,
        redis: &mut RedisConnections,
        policy: &Policy,
        commands: &[AsideCommand<'_>],
    ) -> Result<Self, Failure> {
        let pool = &shared.connections;
        let session = runner_session(&shared.engine.backends.endpoint, login, policy, commands);
        let size: usize = commands.iter().map(|command| command.args().bytes().len()).sum();
        let can_share = session.logins.is_none() && size <= MAX_SHARED_COMMAND && !policy.paused;
        let as_client = if !policy.is_unrestricted() {
            None
        } else if can_share {
            Some(redis.shared_connection(pool, login).await.cloned().map(PooledLink::Shared))
        } else {
            Some(PooledLink::borrow(pool, login.clone()).await)
        };
        let link = match as_client {
            // Redis refuses the client's login if its password has changed since it logged in.
            None | Some(Err(RedisError::Refused(_))) => {
                let login = proxy_login(&shared.engine.backends.endpoint, login);
                if can_share {
                    pool.get(&login).await.map(PooledLink::Shared)
                } else {
                    PooledLink::borrow(pool, login).await
                }
            }
            Some(link) => link,
        };
        let link = link.map_err(Failure::unsent)?;
        let connection = Self { link, session };
        connection.try_logins().await?;
        Ok(connection)
    }

    pub fn link(&self) -> &Link {
        match &self.link {
            PooledLink::Shared(link) => link,
            PooledLink::Borrowed(link, _) => link,
        }
    }

    pub fn give_back(self, connections: &SharedConnections) {
        if let PooledLink::Borrowed(link, login) = self.link {
            connections.give_back(&login, link);
        }
    }

    /// Tries both logins beforehand, because a transaction goes on after a failed AUTH, and would
    /// then run the client's script as the proxy.
    async fn try_logins(&self) -> Result<(), Failure> {
        let Some((proxy, client)) = &self.session.logins else { return Ok(()) };
        let [multi, exec] = ["MULTI", "EXEC"].map(|name| resp::command(&[name]));
        let commands = [multi, client.auth_command(), proxy.auth_command(), exec];
        let replies = self.link().send(commands.iter().map(Vec::as_slice)).await?;
        let reply = resp::decisive_reply(replies);
        let answers = elements(&reply).unwrap_or_else(|| vec![&reply]);
        answers.into_iter().try_for_each(Failure::check_reply)
    }
}

impl PooledLink {
    async fn borrow(connections: &SharedConnections, login: Login) -> Result<Self, RedisError> {
        Ok(Self::Borrowed(connections.borrow(&login).await?, login))
    }
}

/// Carries a transaction on the client's dedicated connection, which holds its watches.
pub struct DedicatedCarrier<'a> {
    endpoint: &'a Endpoint,
    session: &'a Session,
    relay: &'a mut Relay,
    is_restricted: bool,
    /// Set if the connection is lost, or is left with the proxy's login.
    must_hang_up: bool,
}

impl<'a> DedicatedCarrier<'a> {
    pub fn new(
        endpoint: &'a Endpoint,
        session: &'a Session,
        relay: &'a mut Relay,
        policy: &Policy,
    ) -> Self {
        Self {
            endpoint,
            session,
            relay,
            is_restricted: !policy.is_unrestricted(),
            must_hang_up: false,
        }
    }

    pub fn finish(self) -> Result<(), Hangup> {
        if self.must_hang_up { Err(Hangup) } else { Ok(()) }
    }

    async fn ask(&mut self, command: &[u8]) -> Result<Bytes, Failure> {
        let answer = self.relay.ask(self.session, command).await;
        self.must_hang_up |= answer.is_err();
        let answer = answer.unwrap_or_else(|Hangup| Err(RedisError::unavailable("hanging up")));
        answer.map_err(Failure::unanswered)
    }
}

impl Carrier for DedicatedCarrier<'_> {
    async fn carry(&mut self, sent: &Encoded<'_>) -> Result<Bytes, Failure> {
        let as_client = self.session.login.auth_command();
        let as_proxy = proxy_login(self.endpoint, &self.session.login).auth_command();
        if self.is_restricted {
            // Make sure that the client's login still works before giving it up.
            Failure::check_reply(&self.ask(&as_client).await?)?;
        }
        let Some((exec, queued)) = sent.commands.split_last() else { return Ok(Bytes::new()) };
        let dedicated = self.relay.open_dedicated(self.session).await.map_err(Failure::unsent)?;
        if self.is_restricted {
            dedicated.send(&as_proxy, Expect::MUTED);
        }
        for command in queued {
            dedicated.send(command, Expect::MUTED);
        }
        let reply = self.ask(exec).await;
        if self.is_restricted {
            let returned = self.ask(&as_client).await;
            self.must_hang_up |= returned.and_then(|reply| Failure::check_reply(&reply)).is_err();
        }
        reply
    }
}

/// What the `aside` runner must know of the connection that carries these commands.
pub fn runner_session(
    endpoint: &Endpoint,
    login: &Login,
    policy: &Policy,
    commands: &[AsideCommand],
) -> aside::Session {
    let redis_must_check = |command: &AsideCommand| !command.info.is_authorised_by_its_keys();
    let switches = !policy.is_unrestricted() && commands.iter().any(redis_must_check);
    aside::Session {
        protocol: login.protocol,
        databases: policy.keys.databases(login.database),
        ends_in: login.database,
        logins: switches.then(|| (proxy_login(endpoint, login), login.clone())),
    }
}

/// The proxy's user, with the client's database and protocol.
fn proxy_login(endpoint: &Endpoint, client: &Login) -> Login {
    Login { database: client.database, protocol: client.protocol, ..endpoint.own_login.clone() }
}
