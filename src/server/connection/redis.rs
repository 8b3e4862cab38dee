//! The connections to Redis that one client uses: a shared one, and at times a dedicated one.

use std::sync::{Arc, Weak};

use super::dedicated::{DedicatedConnection, Expect};
use super::error::Hangup;
use super::internal_keys::InternalKeyFilter;
use super::session::Session;
use crate::backends::Backends;
use crate::redis::rules::Rules;
use crate::redis::{Link, Login, RedisError, SharedConnections};
use crate::resp::{self, Args, Command, Writer};

const MAX_GREETINGS: usize = 4;

#[derive(Default)]
pub struct RedisConnections {
    shared: Option<Arc<Link>>,
    dedicated: Option<Box<DedicatedConnection>>,
    /// Whether `dedicated` holds state, so that every command must use it and its loss ends the
    /// client.
    pinned: bool,
    /// Whether `dedicated` is inside the MULTI that the client has open, which it need not be
    /// until a plain command comes. Its loss then ends the client too.
    pub in_multi: bool,
    /// The client's CLIENT SETINFO and the like, which each new dedicated connection is told again.
    greetings: Vec<Command>,
    /// The rules that last accepted the login. Set only after the dedicated connection is lost,
    /// since Redis can then no longer revoke the login by closing that.
    login_accepted_by: Option<Weak<Rules>>,
}

impl RedisConnections {
    /// The connection that all clients with this login share.
    pub async fn shared_connection(
        &mut self,
        pool: &SharedConnections,
        login: &Login,
    ) -> Result<&Arc<Link>, RedisError> {
        let link = match self.shared.take().filter(|link| !link.is_closed()) {
            Some(link) => link,
            None => Box::pin(pool.get(login)).await?,
        };
        Ok(self.shared.insert(link))
    }

    pub fn holds_shared_connection(&self) -> bool {
        self.shared.is_some()
    }

    pub fn release_shared_connection(&mut self) {
        self.shared = None;
    }

    pub fn dedicated(&self) -> Option<&DedicatedConnection> {
        self.dedicated.as_deref()
    }

    pub fn dedicated_mut(&mut self) -> Option<&mut DedicatedConnection> {
        self.dedicated.as_deref_mut()
    }

    /// Connects, unless the client has a dedicated connection already.
    pub(super) async fn open_dedicated(
        &mut self,
        backends: &Backends,
        login: &Login,
    ) -> Result<&mut DedicatedConnection, RedisError> {
        let dedicated = match self.dedicated.take() {
            Some(dedicated) => dedicated,
            None => {
                let connection = backends.endpoint.connect(login).await?;
                let filter = InternalKeyFilter::new(backends.names.clone());
                let mut dedicated = Box::new(DedicatedConnection::new(connection, Some(filter)));
                for greeting in &self.greetings {
                    dedicated.send(greeting.args().bytes(), Expect::MUTED);
                }
                self.login_accepted_by = None;
                dedicated
            }
        };
        Ok(self.dedicated.insert(dedicated))
    }

    pub fn replace_dedicated(
        &mut self,
        with: Option<Box<DedicatedConnection>>,
    ) -> Option<Box<DedicatedConnection>> {
        std::mem::replace(&mut self.dedicated, with)
    }

    pub fn close_dedicated(&mut self) {
        self.dedicated = None;
    }

    /// Closes a dedicated connection that has carried only a handshake, so that Redis does not hold
    /// one for every client. A login other than the proxy's keeps it, because an open connection
    /// outlives a change of password.
    #[inline]
    pub fn close_if_only_greeted(&mut self, login: &Login, proxy_login: &Login) {
        let is_proxys =
            || login.username == proxy_login.username && login.password == proxy_login.password;
        if self.dedicated().is_some_and(|dedicated| !dedicated.in_use)
            && !self.pinned
            && (login.password.is_none() || is_proxys())
        {
            self.dedicated = None;
        }
    }

    /// Drops a dedicated connection that has failed. If the client can go on without it, the
    /// replies that it still owed are written to `out` as errors.
    pub(super) fn lose_dedicated(
        &mut self,
        login: &Login,
        error: &RedisError,
        out: &mut Writer,
    ) -> Result<(), Hangup> {
        let dedicated = self.dedicated.take();
        if self.pinned || self.in_multi {
            return Err(Hangup);
        }
        self.login_accepted_by = login.password.as_ref().map(|_| Weak::new());
        if let Some(dedicated) = dedicated {
            dedicated.fail_expected(error, out);
        }
        Ok(())
    }

    /// Redis disconnects the clients of a deleted user, whose name a new user may then take. The
    /// proxy does the same for a client that has lost its dedicated connection.
    #[inline]
    pub fn check_login(&mut self, session: &Session, rules: &Arc<Rules>) -> Result<(), Hangup> {
        if let Some(accepted_by) = &mut self.login_accepted_by
            && accepted_by.as_ptr() != Arc::as_ptr(rules)
        {
            if session.authenticated && rules.lists_users() && !rules.accepts(&session.login) {
                return Err(Hangup);
            }
            *accepted_by = Arc::downgrade(rules);
        }
        Ok(())
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned
    }

    /// From now on, every plain command uses the dedicated connection.
    pub fn pin(&mut self) {
        self.pinned = true;
    }

    /// Keeps a greeting for later connections. After too many, the client keeps this one instead.
    pub fn remember_greeting(&mut self, args: Args) {
        if self.greetings.len() < MAX_GREETINGS {
            self.greetings.push(args.to_command());
        } else {
            self.pin();
        }
    }

    /// Whether opening the dedicated connection would send greetings on it.
    pub(super) fn would_greet(&self) -> bool {
        self.dedicated.is_none() && !self.greetings.is_empty()
    }

    pub fn is_subscribed(&self) -> bool {
        self.dedicated().is_some_and(DedicatedConnection::is_subscribed)
    }

    /// False while the dedicated connection is far behind, or its last command may block.
    pub fn can_take_command(&self) -> bool {
        self.dedicated().is_none_or(|dedicated| !dedicated.is_congested() && !dedicated.may_block())
    }

    /// Ends Redis's side of a transaction, with nothing run.
    pub fn abandon_transaction(&mut self, multi_was_sent: bool, is_watching: bool) {
        if let Some(dedicated) = &mut self.dedicated
            && (multi_was_sent || is_watching)
        {
            let command = if multi_was_sent { "DISCARD" } else { "UNWATCH" };
            dedicated.send(&resp::command(&[command]), Expect::MUTED_IN_MULTI);
        }
    }
}
