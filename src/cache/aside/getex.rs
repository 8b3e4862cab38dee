//! GETEX, with which frameworks give a key a time to idle. It reads as GET does, and renews the copy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::command::AsideCommand;
use super::renewals::can_defer;
use crate::cache::{Cache, Entry, unix_millis};
use crate::mapping::map::Key;
use crate::mapping::ops::{Edit, Value};
use crate::mapping::unit::{Seen, View};
use crate::resp::{Protocol, Writer};

impl Cache {
    /// `None` if it is no mere read, as when it shortens the copy's life. Redis must then run it.
    pub async fn getex(&self, command: &AsideCommand<'_>, protocol: Protocol) -> Option<Bytes> {
        let (op, named, now_ms) = (command.info.op?, command.keys.first()?, unix_millis());
        let key = &Key { map: named.route.map.as_ref().ok()?.clone(), name: named.name.clone() };
        let run = |value: Option<&Value>| {
            let keys = &[Seen { value, expires_at: Some(now_ms), identity: 0 }];
            let mut reply = Vec::new();
            let mut out = Writer::new(&mut reply, protocol);
            let edits = op.run(command.args(), &View { keys, now_ms }, &mut out);
            let edits = edits.inspect_err(|error| out.error(error)).ok();
            (Bytes::from(reply), edits)
        };
        // Bad syntax is no miss.
        if let (error, None) = run(None) {
            return Some(error);
        }
        let entry = match run(Some(&Value::String(Bytes::new()))).1?[..] {
            [] => self.read_one(key).await?,
            [(_, Edit::Expire(expiry))] => {
                self.read_and_renew(key, key.map.copy_life(expiry, now_ms)?).await?
            }
            _ => return None,
        };
        Some(run(entry.value.as_ref()).0)
    }

    async fn read_and_renew(&self, key: &Key, life: Duration) -> Option<Arc<Entry>> {
        let renewals = &self.aside.renewals;
        let remembered = self
            .epoch_for(&[key])
            .and_then(|epoch| epoch.local.as_ref()?.view().get(&key.name).cloned());
        if remembered.is_some_and(|entry| can_defer(&entry, life)) {
            let entry = self.read_one(key).await?;
            if entry.value.is_none() || renewals.defer(key, &entry, life) {
                return Some(entry);
            }
        }
        let entry = self.read_aside(&[&(key.clone(), 1)], life).await.pop()?;
        (entry.deadline <= Instant::now() + life).then_some(entry)
    }

    async fn read_one(&self, key: &Key) -> Option<Arc<Entry>> {
        self.read(&[key.into()], &[]).await.pop()?.ok()
    }
}
