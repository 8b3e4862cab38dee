//! On a Cluster, one transaction takes the keys of one slot. Commands on several are split here.

use std::slice;

use bytes::Bytes;
use futures_util::future::join_all;
use indexmap::IndexMap;

use crate::engine::aside::{AsideCommand, Runner};
use crate::failure::Failure;
use crate::redis::Link;
use crate::redis::cluster::{CROSS_SLOT, Merge, Route};
use crate::server::routing::KeyLookup;

type Piece<'a> = (Option<usize>, AsideCommand<'a>);

/// A command for each slot, and how their replies become one.
fn split<'a>(keys: &'a KeyLookup, whole: &AsideCommand<'a>) -> (Vec<Piece<'a>>, Merge) {
    let piece = |args| keys.aside_command(whole.info, args, keys.mapped_database);
    match Route::of(Some(whole.info), whole.args()) {
        Route::Split(parts, merge) => {
            (parts.iter().map(|(slot, part)| (Some(*slot), piece(part.args()))).collect(), merge)
        }
        Route::One(slot) => (vec![(slot, piece(whole.args()))], Merge::Same),
        _ => (vec![(None, piece(whole.args()))], Merge::Same),
    }
}

pub async fn run_command(
    runner: &Runner<'_>,
    link: &Link,
    keys: &KeyLookup,
    command: &AsideCommand<'_>,
) -> Bytes {
    let (pieces, merge) = split(keys, command);
    let mut running = Vec::new();
    for (_, piece) in &pieces {
        running.push(runner.run_pipeline(link, slice::from_ref(piece)));
    }
    merge.apply(&join_all(running).await.concat())
}

/// Each slot's commands are atomic. The plain keys must share a slot, as in any transaction.
pub async fn run_transaction(
    runner: &Runner<'_>,
    link: &Link,
    keys: &KeyLookup,
    commands: &[AsideCommand<'_>],
) -> Result<Option<Vec<Bytes>>, Failure> {
    let mut by_slot = IndexMap::<Option<usize>, Vec<AsideCommand>>::new();
    let mut plans = Vec::new();
    let all: Vec<_> = commands.iter().map(|command| split(keys, command)).collect();
    let pieces = || all.iter().flat_map(|(pieces, _)| pieces);
    let plain_slot = pieces().find(|(_, piece)| piece.has_plain_keys).map(|(slot, _)| *slot);
    if pieces().any(|(slot, piece)| piece.has_plain_keys && Some(*slot) != plain_slot) {
        return Err(Failure::coded(CROSS_SLOT));
    }
    let main_slot = plain_slot.flatten().or_else(|| pieces().find_map(|(slot, _)| *slot));
    for (pieces, merge) in all {
        let mut groups = Vec::new();
        for (slot, piece) in pieces {
            let group = by_slot.entry(slot.or(main_slot));
            groups.push(group.index());
            group.or_default().push(piece);
        }
        plans.push((groups, merge));
    }

    let mut running = Vec::new();
    for group in by_slot.values() {
        running.push(async move { runner.run_transaction(&mut { link }, group).await });
    }
    let mut outcomes = join_all(running).await;
    if outcomes.iter().all(Result::is_err) {
        return outcomes.swap_remove(0);
    }
    let mut outcomes: Vec<_> = outcomes
        .into_iter()
        .map(|ran| ran.map(|ran| ran.unwrap_or_default().into_iter()))
        .collect();
    let mut next_reply = |group: usize| match &mut outcomes[group] {
        Ok(replies) => replies.next().unwrap_or_default(),
        Err(failure) => failure.encode(),
    };
    let mut replies = Vec::new();
    for (groups, merge) in plans {
        replies.push(merge.apply(&groups.into_iter().map(&mut next_reply).collect::<Vec<_>>()));
    }
    Ok(Some(replies))
}
