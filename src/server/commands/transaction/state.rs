//! A client's open MULTI, if it has one, and its watches.

use std::mem::take;
use std::sync::Arc;

use super::exec::Exec;
use super::multi::Multi;
use super::watch::Watches;
use crate::mapping::schema::Schema;
use crate::server::connection::RedisConnections;

#[derive(Default)]
pub struct Transaction {
    multi: Option<Box<Multi>>,
    watches: Watches,
}

impl Transaction {
    pub fn is_open(&self) -> bool {
        self.multi.is_some()
    }

    pub fn multi(&mut self) -> Option<&mut Multi> {
        self.multi.as_deref_mut()
    }

    /// The maps as they were at MULTI, which hold until its end.
    pub fn schema(&self) -> Option<&Arc<Schema>> {
        Some(self.multi.as_ref()?.schema())
    }

    /// The database in which the next queued command will run.
    pub fn database(&self) -> Option<u32> {
        Some(self.multi.as_ref()?.database)
    }

    pub fn has_watches(&self) -> bool {
        self.watches.has_rows() || self.watches.on_redis()
    }

    pub fn redis_is_watching(&self) -> bool {
        self.watches.on_redis()
    }

    pub(super) fn watches(&mut self) -> &mut Watches {
        &mut self.watches
    }

    pub(super) fn begin(&mut self, multi: Multi) {
        self.multi = Some(Box::new(multi));
    }

    /// Makes the EXEC of an open MULTI fail.
    pub fn abort(&mut self) {
        if let Some(multi) = &mut self.multi {
            multi.abort();
        }
    }

    /// Closes the open MULTI, and hands it over to be run, with the watches.
    pub(super) fn close(&mut self, redis: &mut RedisConnections) -> Option<Exec> {
        let multi = self.multi.take()?;
        Some(Exec::new(*multi, take(&mut self.watches), take(&mut redis.in_multi)))
    }

    /// Ends the MULTI and the watches, here and in Redis, with nothing run.
    pub(super) fn discard(&mut self, redis: &mut RedisConnections) {
        redis.abandon_transaction(redis.in_multi, self.watches.on_redis());
        self.forget(redis);
    }

    /// Ends the MULTI and the watches without telling Redis, which has ended its own.
    pub fn forget(&mut self, redis: &mut RedisConnections) {
        *self = Self::default();
        redis.in_multi = false;
    }

    pub fn forget_watches(&mut self) {
        self.watches = Watches::default();
    }
}
