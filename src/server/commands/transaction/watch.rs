//! WATCH. The engine watches the keys that stand for rows, and Redis the others.

use std::borrow::Cow;

use bytes::Bytes;

use crate::engine::Engine;
use crate::mapping::map::Key;
use crate::mapping::schema::Schema;
use crate::mapping::watch::Watch;
use crate::redis::commands::CommandInfo;
use crate::resp::{Args, Command};
use crate::server::connection::{CommandResult, Relay, Session};
use crate::server::routing::Policy;

const MAX_WATCHED: usize = 1_000_000;

#[derive(Default)]
pub struct Watches {
    /// Each mapped key, and what EXEC must find. `None` if that could not be read.
    rows: Vec<(Bytes, Option<Watch>)>,
    on_redis: bool,
}

impl Watches {
    pub fn has_rows(&self) -> bool {
        !self.rows.is_empty()
    }

    /// Whether Redis has been asked to watch any key.
    pub fn on_redis(&self) -> bool {
        self.on_redis
    }

    /// `None` if a watch has failed already, because its row could not be read or its map has gone.
    pub fn rows(&self, schema: &Schema) -> Option<Vec<(Key, Watch)>> {
        self.rows.iter().map(|(name, watch)| schema.key(name).zip(*watch)).collect()
    }

    pub async fn watch(
        &mut self,
        engine: &Engine,
        session: &Session,
        relay: &mut Relay,
        policy: &Policy,
        info: &CommandInfo,
        args: Args<'_>,
    ) -> CommandResult {
        let mut for_redis = vec![Cow::from(&args[0])];
        let mut keys = Vec::new();
        for name in args.iter().skip(1) {
            if !policy.keys.maps_apply {
                for_redis.push(name.into());
            } else if let Some(key) = policy.keys.row_key(name)? {
                keys.push(key);
            } else {
                for_redis.push(policy.keys.aside_name(name).unwrap_or(name.into()));
            }
        }
        if !keys.is_empty() {
            policy.authorise(info, args)?;
            if self.rows.len() + keys.len() > MAX_WATCHED {
                return Err("ERR too many watched keys".into());
            }
            relay.drain(session).await?;
            let started = engine.watch(&keys).await;
            for (nth, key) in keys.into_iter().enumerate() {
                self.rows.push((key.name, started.as_ref().ok().map(|watches| watches[nth])));
            }
            started.map_err(|failure| failure.line())?;
        }
        if for_redis.len() == 1 {
            relay.reply(session, |out| out.ok());
            return Ok(());
        }
        // Set even if Redis cannot be reached, so that EXEC then fails.
        self.on_redis = true;
        relay.forward(session, Command::new(&for_redis).args(), false).await?;
        relay.redis.pin();
        Ok(())
    }
}
