//! WATCH. The cache watches mapped keys, and Redis the others.

use std::borrow::Cow;

use bytes::Bytes;

use crate::mapping::unit::Watch;
use crate::redis::commands::CommandInfo;
use crate::resp::{Args, Command};
use crate::server::client::{Client, Hangup};
use crate::server::mapped::Context;

const MAX_WATCHED: usize = 1_000_000;

#[derive(Default)]
pub struct Watches {
    /// Each mapped key, and what EXEC must find. `None` if that could not be read.
    pub(super) rows: Vec<(Bytes, Option<Watch>)>,
    pub on_redis: bool,
}

impl Watches {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && !self.on_redis
    }
}

impl Client {
    pub(super) async fn watch(
        &mut self,
        context: &Context,
        info: &CommandInfo,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        let (mut plain, mut keys) = (vec![Cow::from(&args[0])], Vec::new());
        for name in args.iter().skip(1) {
            match if context.maps_apply { context.row_key(name) } else { Ok(None) } {
                Ok(Some(key)) => keys.push(key),
                Ok(None) => {
                    let aside = context.aside_name(name).filter(|_| context.maps_apply);
                    plain.push(aside.unwrap_or(name.into()));
                }
                Err(error) => return self.conclude(|writer| writer.error(&error)),
            }
        }
        if !keys.is_empty() {
            if let Err(denial) = context.authorise(info, args) {
                return self.conclude(|writer| writer.error(&denial));
            }
            if self.watches.rows.len() + keys.len() > MAX_WATCHED {
                return self.conclude(|writer| writer.error("ERR too many watched keys"));
            }
            self.drain_own().await?;
            let loaded = self.shared.engine.watch(&keys).await;
            let watch = |nth: usize| loaded.as_ref().ok().map(|watches| watches[nth]);
            self.watches
                .rows
                .extend(keys.into_iter().enumerate().map(|(nth, key)| (key.name, watch(nth))));
            if let Err(failure) = loaded {
                return self.conclude(|writer| writer.error(&failure.line()));
            }
        }
        if plain.len() == 1 {
            return self.conclude(|writer| writer.ok());
        }
        self.forward_own(Command::new(&plain).args(), false).await;
        self.watches.on_redis = true;
        self.pinned |= self.own.is_some();
        Ok(())
    }
}
