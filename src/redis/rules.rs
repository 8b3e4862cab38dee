//! What Redis says about its commands and users, kept current and remembered while it is down.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use tokio::sync::Mutex;

use super::acl::{Acl, User};
use super::commands::CommandTable;
use super::endpoint::Endpoint;
use super::error::RedisError;
use super::link::Link;
use super::login::Login;
use crate::batch::{Batcher, Work};
use crate::resp::Frame;

pub struct Rules {
    pub commands: Arc<CommandTable>,
    /// Redis's reply to HELLO.
    pub hello: Frame,
    /// Whether a client needs no password.
    pub open: bool,
    users: Users,
}

enum Users {
    Listed {
        acl: Acl,
        lines: Vec<Bytes>,
    },
    /// Redis would not list its users. Only the proxy's own is known, and Redis itself limits
    /// what the cache does under that name.
    Unlisted {
        own: Login,
        user: Arc<User>,
    },
}

impl Rules {
    /// The rules of the user that a client logged in as.
    pub fn user(&self, login: &Login) -> Option<&Arc<User>> {
        match &self.users {
            Users::Listed { acl, .. } => acl.user(username(login)),
            Users::Unlisted { own, user } => (username(own) == username(login)).then_some(user),
        }
    }

    pub fn accepts(&self, login: &Login) -> bool {
        match &self.users {
            Users::Listed { .. } => {
                let password = login.password.as_deref().unwrap_or_default();
                self.user(login).is_some_and(|user| user.accepts(password))
            }
            Users::Unlisted { own, .. } => {
                self.user(login).is_some() && own.password == login.password
            }
        }
    }

    pub fn lists_users(&self) -> bool {
        matches!(self.users, Users::Listed { .. })
    }
}

fn username(login: &Login) -> &[u8] {
    login.username.as_deref().unwrap_or(b"default")
}

pub struct RulesWatch {
    current: Arc<ArcSwapOption<Rules>>,
    refreshes: Batcher<Refresh>,
}

impl RulesWatch {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        let current = Arc::new(ArcSwapOption::empty());
        let refresh = Refresh { endpoint, current: current.clone(), link: Mutex::new(None) };
        Self { current, refreshes: Batcher::new(refresh) }
    }

    /// `None` until Redis has been reached once.
    pub fn current(&self) -> arc_swap::Guard<Option<Arc<Rules>>> {
        self.current.load()
    }

    /// Reads the users again. With `commands`, or on a new connection, the command table too.
    pub async fn refresh(&self, commands: bool) -> Result<(), RedisError> {
        let done = self.refreshes.submit(commands, 1).await;
        done.unwrap_or_else(|_| Err(RedisError::unavailable("shutting down")))
    }
}

struct Refresh {
    endpoint: Arc<Endpoint>,
    current: Arc<ArcSwapOption<Rules>>,
    link: Mutex<Option<Link>>,
}

impl Work for Refresh {
    type Job = bool;
    type Output = Result<(), RedisError>;

    const MAX_WEIGHT: usize = usize::MAX;
    const MAX_SLOW: usize = 0;

    async fn run(&self, jobs: Vec<bool>) -> Vec<Self::Output> {
        vec![self.refresh(jobs.contains(&true)).await; jobs.len()]
    }
}

impl Refresh {
    async fn refresh(&self, commands_too: bool) -> Result<(), RedisError> {
        let mut kept = self.link.lock().await;
        let (link, known) = match kept.take().filter(|link| !link.is_closed()) {
            Some(link) => (link, self.current.load_full().filter(|_| !commands_too)),
            None => (self.endpoint.own_link(self.endpoint.timeout).await?, None),
        };
        let (commands, hello) = match &known {
            Some(known) => (known.commands.clone(), known.hello.clone()),
            None => {
                let commands = CommandTable::parse(&link.call(&["COMMAND"]).await?);
                // Not even SELECT would be recognised, so mapped keys could be reached unseen.
                if commands.iter().next().is_none() {
                    return Err(RedisError::unavailable("its reply to COMMAND lists no commands"));
                }
                (Arc::new(commands), link.call(&["HELLO"]).await?)
            }
        };
        let listed = kept.insert(link).call(&["ACL", "LIST"]).await;
        let (users, open) = match listed {
            Ok(list) => {
                let lines: Vec<_> = list.items().iter().filter_map(Frame::bytes).cloned().collect();
                if let Some(Users::Listed { lines: old, .. }) = known.as_ref().map(|k| &k.users)
                    && *old == lines
                {
                    return Ok(());
                }
                let acl = Acl::parse(&lines, &commands, self.endpoint.own_login.database);
                let open = acl.user(b"default").is_some_and(|user| user.needs_no_password());
                (Users::Listed { acl, lines }, open)
            }
            Err(error) if error.has_code(&["NOPERM", "ERR"]) => {
                let (own, user) = (self.endpoint.own_login.clone(), Arc::new(User::unrestricted()));
                (Users::Unlisted { own, user }, self.needs_no_password().await?)
            }
            Err(error) => return Err(error),
        };
        self.current.store(Some(Arc::new(Rules { commands, hello, open, users })));
        Ok(())
    }

    async fn needs_no_password(&self) -> Result<bool, RedisError> {
        let connection = self.endpoint.connect(&Login::default()).await?;
        match Link::spawn(connection, self.endpoint.timeout, None).call(&["HELLO"]).await {
            Err(error) if error.has_code(&["NOAUTH"]) => Ok(false),
            result => result.map(|_| true),
        }
    }
}
