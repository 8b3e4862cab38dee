//! What all clients share.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};

use super::shutdown::Shutdown;
use crate::config::Config;
use crate::engine::Engine;
use crate::follower::Follower;
use crate::redis::rules::RulesWatch;
use crate::redis::{Login, RedisError, SharedConnections};

pub struct Shared {
    /// As at start. The engine has the current maps.
    pub config: Config,
    pub engine: Engine,
    pub follower: Follower,
    pub rules: RulesWatch,
    pub connections: SharedConnections,
    pub clients: ClientCount,
    pub shutdown: Shutdown,
    /// Whether the last regular reading of Redis's rules succeeded.
    redis_answers: AtomicBool,
    /// The highest database number that Redis is known to have.
    highest_database: AtomicU32,
}

impl Shared {
    pub fn new(config: Config, engine: Engine) -> Self {
        let endpoint = &engine.backends.endpoint;
        Self {
            follower: Follower::new(engine.backends.clone(), engine.evictor.listener.clone()),
            rules: RulesWatch::new(endpoint.clone()),
            connections: SharedConnections::new(endpoint.clone(), config.redis.command_timeout),
            clients: ClientCount::default(),
            shutdown: Shutdown::default(),
            redis_answers: AtomicBool::new(false),
            highest_database: AtomicU32::new(config.redis.url.database),
            engine,
            config,
        }
    }

    /// Why the maps cannot be used with this Redis.
    pub fn backend_fault(&self) -> Option<&'static str> {
        let fault = self.rules.current().as_ref()?.commands.fault();
        fault.filter(|_| !self.engine.backends.config.get().maps.is_empty())
    }

    /// Reads Redis's users again, which also shows whether Redis answers.
    pub async fn refresh_rules(&self) {
        let answered = self.rules.refresh(false).await.is_ok();
        self.redis_answers.store(answered, Relaxed);
    }

    pub fn redis_is_up(&self) -> bool {
        if self.engine.backends.config.get().maps.is_empty() {
            self.redis_answers.load(Relaxed)
        } else {
            self.engine.backends.trust.links().is_ok()
        }
    }

    /// Whether the rules that were last read from Redis accept this login.
    pub fn is_known_login(&self, login: &Login) -> bool {
        self.rules.current().as_ref().is_some_and(|rules| rules.accepts(login))
    }

    /// Whether a SELECT of this database would succeed.
    pub async fn has_database(&self, login: &Login, database: u32) -> Result<bool, RedisError> {
        if database <= self.highest_database.load(Relaxed) {
            return Ok(true);
        }
        match self.engine.backends.endpoint.connect(&Login { database, ..login.clone() }).await {
            Ok(_) => {
                self.highest_database.fetch_max(database, Relaxed);
                Ok(true)
            }
            Err(error) if error.has_code(&["ERR"]) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

#[derive(Default)]
pub struct ClientCount(AtomicUsize);

impl ClientCount {
    /// Returns how many there were before.
    pub fn add(&self) -> usize {
        self.0.fetch_add(1, Relaxed)
    }

    pub fn remove(&self) {
        self.0.fetch_sub(1, Relaxed);
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}
