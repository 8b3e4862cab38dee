//! GETEX, with which frameworks give a key a time to idle. It reads as GET does, and renews the copy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::edits::Edits;
use super::ledger::absent;
use super::renewals::can_defer;
use crate::cache::{Cache, Entry};
use crate::mapping::map::Key;
use crate::mapping::ops::Value;
use crate::mapping::unit::Step;
use crate::resp::Protocol;

impl Cache {
    /// `None` if it is no mere read: it is malformed, or it shortens the copy's life.
    pub(super) async fn getex(&self, step: &Step, protocol: Protocol) -> Option<Vec<u8>> {
        let run = |copy| Edits::run(std::slice::from_ref(step), vec![copy], protocol);
        let trial = run(Entry { value: Some(Value::String(Bytes::new())), ..absent() });
        let (_, edited) = trial.keys.first()?;
        if edited.after.is_some() || trial.replies[0].starts_with(b"-") {
            return None;
        }
        let entry = match edited.life {
            Some(life) => self.read_and_renew(edited.key, life).await?,
            None => self.read_one(edited.key).await?,
        };
        run(Entry::clone(&entry)).replies.pop()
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
