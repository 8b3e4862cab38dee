//! Commands that read, evict or retime copies, and touch no row.

use std::time::Duration;

use indexmap::IndexMap;

use super::outcome::Replies;
use super::read_through::ReadThrough;
use crate::copies::evictor::Evictor;
use crate::copies::local_reads::{self, KeyRef, Lease};
use crate::failure::Failure;
use crate::mapping::group::AtomicGroup;
use crate::mapping::map::Key;
use crate::mapping::ops::Edit;
use crate::mapping::run::{KeyState, KeyStates};
use crate::resp::{Protocol, Writer};
use crate::trust::unix_millis;

/// Runs a group that needs no transaction.
pub async fn run_on_copies(
    rows: &ReadThrough,
    evictor: &Evictor,
    group: &AtomicGroup,
    protocol: Protocol,
) -> Result<Replies, Failure> {
    let mut replies = Replies::new();
    // Loading a row only to evict it would be waste, and would fail while Postgres is down.
    if group.commands.iter().all(|command| command.op.is_plain_delete) {
        for command in &group.commands {
            let evicted = evictor.evict(&command.keys).await?;
            let mut reply = Vec::new();
            Writer::new(&mut reply, protocol).integer(evicted);
            replies.push(Ok(reply));
        }
        return Ok(replies);
    }
    // All keys are read at one instant, and a read that follows a DEL must not find the old copy.
    // So the evictions come first.
    for command in group.commands.iter().filter(|command| command.op.is_plain_delete) {
        evictor.evict(&command.keys).await?;
    }
    let wanted: Vec<_> = group.keys().map(KeyRef::from).collect();
    let everything = 0..wanted.len();
    let reads = local_reads::read(
        &evictor.trust,
        rows,
        &wanted,
        std::slice::from_ref(&everything),
        Lease::Ignored,
    )
    .await;
    let entries = reads.into_iter().collect::<Result<Vec<_>, _>>()?;
    let mut entries = entries.iter();
    let now_ms = unix_millis();
    // Each distinct key, and the life that the commands so far have given its copy.
    let mut lives = IndexMap::<_, (&Key, Option<Duration>)>::new();
    for command in &group.commands {
        let mut keys = Vec::with_capacity(command.keys.len());
        for (key, entry) in command.keys.iter().zip(entries.by_ref()) {
            let known = lives.entry(&key.name);
            let identity = known.index();
            let expires_at = match known.or_insert((key, None)).1 {
                Some(life) if !life.is_zero() => now_ms + life.as_millis() as i64,
                _ => entry.expires_at(now_ms),
            };
            keys.push(KeyState {
                value: entry.value.as_ref(),
                expires_at: Some(expires_at),
                identity,
            });
        }
        let states = KeyStates { keys: &keys, now_ms };
        match states.run(command, protocol) {
            Ok((reply, edits)) => {
                for (nth, edit) in edits {
                    lives[keys[nth].identity].1 = match edit {
                        Edit::Expire(expiry) => command.keys[nth].map.copy_life(expiry, now_ms),
                        _ => Some(Duration::ZERO),
                    };
                }
                replies.push(Ok(reply));
            }
            Err(error) => replies.push(Err(Failure::coded(error))),
        }
    }
    let lives: Vec<_> = lives.into_values().filter_map(|(key, life)| Some((key, life?))).collect();
    if !lives.is_empty() {
        evictor.set_lives(&lives).await?;
    }
    Ok(replies)
}
