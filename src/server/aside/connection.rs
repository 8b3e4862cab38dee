//! Which connection carries a client's commands on `aside` keys, and under whose login.
//!
//! The checks need the proxy's own keys, which a restricted user may not touch. Such a user's
//! commands travel under the proxy's login, once the proxy has applied the user's rules to them.
//! Where only Redis can apply those, as inside a script, the transaction logs the user in for them.

use std::sync::Arc;

use bytes::Bytes;

use crate::engine::aside::{AsideCommand, Carrier, Encoded, Session};
use crate::failure::Failure;
use crate::redis::commands::{CommandInfo, Role};
use crate::redis::{Link, Login, RedisError, SharedConnections};
use crate::resp;
use crate::resp::elements;
use crate::server::client::{Client, Hangup};
use crate::server::mapped::{Context, MAX_SHARED_COMMAND};
use crate::server::own::Expect;

pub struct Connection {
    link: Held,
    pub session: Session,
}

enum Held {
    Shared(Arc<Link>),
    Borrowed(Link, Login),
}

impl Connection {
    pub async fn choose(
        client: &mut Client,
        context: &Context,
        commands: &[AsideCommand<'_>],
    ) -> Result<Self, Failure> {
        let session = session(client, context, commands);
        let size: usize = commands.iter().map(|command| command.args().bytes().len()).sum();
        let can_share = session.logins.is_none() && size <= MAX_SHARED_COMMAND && !context.paused;
        let mut link = Err(None);
        if context.is_unrestricted() {
            link = match can_share {
                true => client.lane().await.map(|link| Held::Shared(link.clone())),
                false => Held::borrow(&client.shared.connections, client.login.clone()).await,
            }
            .map_err(Some);
        }
        // The client's password may have changed since it logged in.
        if let Err(None | Some(RedisError::Refused(_))) = link {
            let (connections, login) = (&client.shared.connections, proxy_login(client));
            link = match can_share {
                true => connections.get(&login).await.map(Held::Shared),
                false => Held::borrow(connections, login).await,
            }
            .map_err(Some);
        }
        let link =
            link.map_err(|error| Failure::coded(error.map(|e| e.unsent()).unwrap_or_default()))?;
        let connection = Self { link, session };
        connection.try_logins().await?;
        Ok(connection)
    }

    pub fn link(&self) -> &Link {
        match &self.link {
            Held::Shared(link) => link,
            Held::Borrowed(link, _) => link,
        }
    }

    pub fn give_back(self, connections: &SharedConnections) {
        if let Held::Borrowed(link, login) = self.link {
            connections.give_back(&login, link);
        }
    }

    /// A transaction goes on after a failed AUTH, and would run the client's script as the proxy.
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

impl Held {
    async fn borrow(connections: &SharedConnections, login: Login) -> Result<Self, RedisError> {
        Ok(Self::Borrowed(connections.borrow(&login).await?, login))
    }
}

/// Carries a transaction on the client's own connection, which holds its watches.
pub struct DedicatedCarrier<'a> {
    client: &'a mut Client,
    is_restricted: bool,
    /// Set if the connection is lost, or is left with the proxy's login.
    must_hang_up: bool,
}

impl<'a> DedicatedCarrier<'a> {
    pub fn new(client: &'a mut Client, context: &Context) -> Self {
        Self { client, is_restricted: !context.is_unrestricted(), must_hang_up: false }
    }

    pub fn finish(self) -> Result<(), Hangup> {
        if self.must_hang_up { Err(Hangup) } else { Ok(()) }
    }

    async fn ask(&mut self, command: &[u8]) -> Result<Bytes, Failure> {
        let answer = self.client.ask_own(command).await;
        self.must_hang_up |= answer.is_err();
        let answer = answer.unwrap_or_else(|Hangup| Err(RedisError::unavailable("hanging up")));
        answer.map_err(|error| Failure::unanswered(error))
    }
}

impl Carrier for DedicatedCarrier<'_> {
    async fn carry(&mut self, sent: &Encoded<'_>) -> Result<Bytes, Failure> {
        let (as_client, as_proxy) =
            (self.client.login.auth_command(), proxy_login(self.client).auth_command());
        if self.is_restricted {
            // Shows that there is a way back.
            Failure::check_reply(&self.ask(&as_client).await?)?;
        }
        let Some((exec, queued)) = sent.commands.split_last() else { return Ok(Bytes::new()) };
        let own = self.client.open_own().await.map_err(|error| Failure::unsent(error))?;
        if self.is_restricted {
            own.send(&as_proxy, Expect::MUTED);
        }
        queued.iter().for_each(|command| own.send(command, Expect::MUTED));
        let reply = self.ask(exec).await;
        if self.is_restricted {
            let returned = self.ask(&as_client).await;
            self.must_hang_up |= returned.and_then(|reply| Failure::check_reply(&reply)).is_err();
        }
        reply
    }
}

pub fn session(client: &Client, context: &Context, commands: &[AsideCommand]) -> Session {
    let redis_must_check = |command: &AsideCommand| !keys_say_all(command.info);
    let switches = !context.is_unrestricted() && commands.iter().any(redis_must_check);
    Session {
        protocol: client.login.protocol,
        databases: context.databases(client.login.database),
        ends_in: client.login.database,
        logins: switches.then(|| (proxy_login(client), client.login.clone())),
    }
}

/// Whether a command in a transaction neither needs nor leaves any state on its connection.
pub fn is_stateless(info: &CommandInfo) -> bool {
    use Role::*;
    matches!(info.role, Plain | Publish | Script | Move | Copy) && !info.admin
}

/// Whether its name and its keys decide if a user may run it.
fn keys_say_all(info: &CommandInfo) -> bool {
    // SORT's patterns reach further keys, and a module's command may do anything.
    let is_known = info.categories.iter().any(|name| name == "fast" || name == "slow");
    matches!(info.role, Role::Plain | Role::Move | Role::Copy)
        && is_known
        && !info.name.starts_with("sort")
}

fn proxy_login(client: &Client) -> Login {
    let Login { database, protocol, .. } = client.login;
    Login { database, protocol, ..client.shared.engine.backends.endpoint.own_login.clone() }
}
