//! The loop that serves one client: wait for commands, and hand them to `pipeline` or `commands`.

use std::sync::Arc;

use tokio::io::AsyncWriteExt;

use super::commands::{self, Transaction};
use super::connection::{Hangup, Relay, Session};
use super::pipeline;
use super::routing::{KeyLookup, Policy};
use super::run::{Run, RunLimits};
use super::shared::Shared;
use super::window::Window;
use crate::copies::local_reads::Lease;
use crate::net::{Accepted, Stream};
use crate::resp::Limits;

pub async fn serve(shared: Arc<Shared>, accepted: Accepted) {
    let admitted = shared.clients.add() < shared.config.limits.max_clients;
    if let Ok(mut stream) = Box::pin(accepted.handshake()).await {
        if admitted {
            Client::new(&shared, stream).run(&shared).await;
        } else {
            let _ = stream.write_all(b"-ERR max number of clients reached\r\n").await;
        }
    }
    shared.clients.remove();
}

/// Owns the parts of a client's state, and lends each function those that it needs.
struct Client {
    session: Session,
    relay: Relay,
    transaction: Transaction,
    window: Window,
}

impl Client {
    fn new(shared: &Arc<Shared>, stream: Stream) -> Self {
        Self {
            session: Session::default(),
            relay: Relay::new(shared.clone(), stream),
            transaction: Transaction::default(),
            window: Window::new(shared.config.limits.max_reply_buffer),
        }
    }

    async fn run(&mut self, shared: &Shared) {
        while self.relay.wait_until(&self.session, |relay| relay.socket.has_news()).await.is_ok() {
            if !self.relay.socket.take_new_input() {
                let _ = self.relay.drain(&self.session).await;
                break;
            }
            // Boxed, so that an idle connection does not carry the state of a busy one.
            if Box::pin(self.run_commands(shared)).await.is_err() {
                break;
            }
        }
        self.relay.redis.close_dedicated();
        let flush = self.relay.socket.flush();
        let _ = Box::pin(tokio::time::timeout(shared.config.shutdown_timeout, flush)).await;
    }

    /// Runs the commands that have arrived whole.
    async fn run_commands(&mut self, shared: &Shared) -> Result<(), Hangup> {
        let mut policy = self.policy(shared).await;
        self.check_login(&policy)?;
        let (requests, fault) = self.relay.socket.take_requests(Limits {
            max_bulk: shared.config.limits.max_bulk,
            authenticated: self.session.authenticated,
        });
        let mut next = 0;
        while next < requests.len() {
            // Access rules and maps may have changed during a wait that has no bound.
            if pipeline::make_room(&self.session, &mut self.relay, &self.window).await? {
                policy = self.policy(shared).await;
                self.check_login(&policy)?;
            }
            let mut answered = 0;
            if let Some(limits) = self.run_limits() {
                let run = Run::gather(&policy, &requests, next, limits);
                let Self { session, relay, window, .. } = self;
                answered = pipeline::execute(shared, session, relay, window, run).await?;
            }
            // A run with large replies may have waited likewise, between its parts.
            if self.window.had_large_replies() {
                policy = self.policy(shared).await;
                self.check_login(&policy)?;
            }
            if answered == 0 {
                let Self { session, relay, transaction, .. } = self;
                let args = requests.args(next);
                Box::pin(commands::dispatch(shared, session, relay, transaction, &policy, args))
                    .await?;
                policy = self.policy(shared).await;
            }
            next += answered.max(1);
        }
        if let Some(fault) = fault {
            self.relay.drain(&self.session).await?;
            self.relay.socket.writer(self.session.protocol()).error(&format!("ERR {fault}"));
            return Err(Hangup);
        }
        if shared.shutdown.has_begun() {
            self.relay.drain(&self.session).await?;
            return Err(Hangup);
        }
        Ok(())
    }

    /// `None` if the client's state makes each command run by itself.
    fn run_limits(&self) -> Option<RunLimits> {
        let is_ordinary = self.session.is_ordinary()
            && !self.transaction.is_open()
            && !self.relay.redis.is_subscribed();
        is_ordinary.then(|| RunLimits {
            max_commands: self.window.commands(),
            may_forward: !self.relay.redis.is_pinned(),
            may_take_multi: !self.transaction.has_watches(),
        })
    }

    /// The maps and access rules that hold for this client now.
    async fn policy(&mut self, shared: &Shared) -> Policy {
        let mut rules = Option::clone(&shared.rules.current());
        if rules.is_none() && Box::pin(shared.rules.refresh(true)).await.is_ok() {
            rules = Option::clone(&shared.rules.current());
        }
        self.session.authenticated |= rules.as_ref().is_some_and(|rules| rules.open);
        let login = &self.session.login;
        let database = self.transaction.database().unwrap_or(login.database);
        Policy {
            keys: KeyLookup::new(&shared.engine.backends, self.transaction.schema(), database),
            user: rules.as_ref().and_then(|rules| rules.user(login)).cloned(),
            paused: shared.engine.backends.endpoint.pause.is_on(),
            is_watching: self.transaction.redis_is_watching(),
            lease: match self.transaction.has_watches() && crate::sabotage::holds("lease-watch") {
                true => Lease::Ignored,
                false => Lease::Used,
            },
            rules,
        }
    }

    fn check_login(&mut self, policy: &Policy) -> Result<(), Hangup> {
        match &policy.rules {
            Some(rules) => self.relay.redis.check_login(&self.session, rules),
            None => Ok(()),
        }
    }
}
