//! Commands that read, evict or retime copies, and touch no row.

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;

use super::read_through::ReadThrough;
use crate::copies::evictor::Evictor;
use crate::copies::local_reads::{self, KeyRef};
use crate::failure::Failure;
use crate::mapping::group::{AtomicGroup, KeyState, KeyStates, MappedCommand};
use crate::mapping::map::Key;
use crate::mapping::ops::Edit;
use crate::resp::{Protocol, Writer};
use crate::trust::{Entry, unix_millis};

/// Runs a group that needs no transaction, and returns its reply.
pub async fn run_on_copies(
    rows: &ReadThrough,
    evictor: &Evictor,
    group: &AtomicGroup,
    protocol: Protocol,
) -> Result<Vec<u8>, Failure> {
    let mut out = Vec::new();
    let mut writer = Writer::new(&mut out, protocol);
    group.open_reply(&mut writer);
    let evicts = |command: &&MappedCommand| matches!(command.op.name, "del" | "unlink");
    // Loading a row only to evict it would be waste, and would fail while Postgres is down.
    if group.commands.iter().all(|command| evicts(&command)) {
        for command in &group.commands {
            writer.integer(evictor.evict(&command.keys).await?);
        }
        return Ok(out);
    }
    // A read that follows an eviction must not find the copy, and all are read at one instant.
    for command in group.commands.iter().filter(evicts) {
        evictor.evict(&command.keys).await?;
    }
    let wanted: Vec<_> = group.keys().map(KeyRef::from).collect();
    let everything = 0..wanted.len();
    let reads =
        local_reads::read(&evictor.trust, rows, &wanted, std::slice::from_ref(&everything)).await;
    let entries = reads.into_iter().collect::<Result<Vec<_>, _>>()?;
    let (mut entries, now_ms) = (entries.iter(), unix_millis());
    let mut lives = IndexMap::new();
    for command in &group.commands {
        let see = |(key, entry): (_, _)| {
            let (key, entry): (&Key, &Arc<Entry>) = (key, entry);
            let known = lives.entry(&key.name);
            let identity = known.index();
            let life: Option<Duration> = known.or_insert((key, None)).1;
            let set =
                life.filter(|life| !life.is_zero()).map(|life| now_ms + life.as_millis() as i64);
            KeyState {
                value: entry.value.as_ref(),
                expires_at: set.or(Some(entry.expires_at(now_ms))),
                identity,
            }
        };
        let seen: Vec<_> = command.keys.iter().zip(entries.by_ref()).map(see).collect();
        let edits = KeyStates { keys: &seen, now_ms }.run(command, &mut writer);
        for (nth, edit) in edits.inspect_err(|error| writer.error(error)).unwrap_or_default() {
            lives[seen[nth].identity].1 = match edit {
                Edit::Expire(expiry) => command.keys[nth].map.copy_life(expiry, now_ms),
                _ => Some(Duration::ZERO),
            };
        }
    }
    let lives: Vec<_> = lives.into_values().filter_map(|(key, life)| Some((key, life?))).collect();
    if !lives.is_empty() {
        evictor.set_lives(&lives).await?;
    }
    Ok(out)
}
