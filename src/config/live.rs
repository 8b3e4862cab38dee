//! The configuration of a running proxy, whose maps SIGHUP can replace.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::settings::Config;

pub struct LiveConfig {
    config: ArcSwap<Config>,
    maps_changed: Notify,
}

impl LiveConfig {
    pub fn new(config: Config) -> Self {
        Self { config: ArcSwap::from_pointee(config), maps_changed: Notify::new() }
    }

    pub fn get(&self) -> Arc<Config> {
        self.config.load_full()
    }

    /// Takes the maps of another configuration, which the caller has checked.
    pub fn replace_maps(&self, from: &Config) {
        let (maps, plain_keys) = (from.maps.clone(), from.plain_keys.clone());
        self.config.store(Arc::new(Config { maps, plain_keys, ..Config::clone(&self.get()) }));
        self.maps_changed.notify_waiters();
    }

    /// With no maps, the proxy keeps nothing in Redis and leaves Postgres alone.
    pub async fn wait_for_maps(&self) {
        loop {
            let changed = self.maps_changed.notified();
            if !self.get().maps.is_empty() {
                return;
            }
            changed.await;
        }
    }
}
