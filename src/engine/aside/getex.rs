//! GETEX, with which frameworks give a key a time to idle. It reads as GET does, and renews the
//! copy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::command::AsideCommand;
use super::reader::Reader;
use super::renewals::{Renewals, can_defer};
use crate::copies::local_reads::{self, Lease};
use crate::mapping::map::Key;
use crate::mapping::ops::{Edit, Value};
use crate::mapping::run::{KeyState, KeyStates};
use crate::resp::{Protocol, Writer};
use crate::trust::{Entry, unix_millis};

pub async fn getex(
    reader: &Reader<'_>,
    renewals: &Renewals,
    command: &AsideCommand<'_>,
    protocol: Protocol,
) -> Option<Bytes> {
    let (op, named, now_ms) = (command.info.op?, command.keys.first()?, unix_millis());
    let key = &Key { map: named.route.map.as_ref().ok()?.clone(), name: named.name.clone() };
    let run = |value: Option<&Value>| {
        let keys = &[KeyState { value, expires_at: Some(now_ms), identity: 0 }];
        let mut reply = Vec::new();
        let mut out = Writer::new(&mut reply, protocol);
        let edits = op.run(command.args(), &KeyStates { keys, now_ms }, &mut out);
        let edits = edits.inspect_err(|error| out.error(error)).ok();
        (Bytes::from(reply), edits)
    };
    // A syntax error is answered first, so that it does not count as a miss.
    if let (error, None) = run(None) {
        return Some(error);
    }
    let entry = match run(Some(&Value::String(Bytes::new()))).1?[..] {
        [] => read_one(reader, key).await?,
        [(_, Edit::Expire(expiry))] => {
            read_and_renew(reader, renewals, key, key.map.copy_life(expiry, now_ms)?).await?
        }
        _ => return None,
    };
    Some(run(entry.value.as_ref()).0)
}

async fn read_and_renew(
    reader: &Reader<'_>,
    renewals: &Renewals,
    key: &Key,
    life: Duration,
) -> Option<Arc<Entry>> {
    let remembered = reader
        .ledgers
        .epoch_for(&[key])
        .and_then(|epoch| epoch.local.as_ref()?.view().get(&key.name).cloned());
    if remembered.is_some_and(|entry| can_defer(&entry, life)) {
        let entry = read_one(reader, key).await?;
        if entry.value.is_none() || renewals.defer(key, &entry, life) {
            return Some(entry);
        }
    }
    let entry = reader.read_aside(&[&(key.clone(), 1)], life).await.pop()?;
    (entry.deadline <= Instant::now() + life).then_some(entry)
}

async fn read_one(reader: &Reader<'_>, key: &Key) -> Option<Arc<Entry>> {
    local_reads::read(&reader.ledgers.trust, reader, &[key.into()], &[], Lease::Used)
        .await
        .pop()?
        .ok()
}
