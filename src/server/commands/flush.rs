//! FLUSHALL, FLUSHDB and SWAPDB, which must not take the write-behind queue with them.

use crate::engine::Engine;
use crate::engine::write_behind::queue;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::{Args, Command};
use crate::server::routing::Policy;

/// A script to send instead of a command that would empty the queue. Since it is one command, it
/// can take the other's place in a MULTI too. An error if the user may not run the command.
pub async fn replacement(
    engine: &Engine,
    policy: &Policy,
    info: &CommandInfo,
    args: Args<'_>,
) -> Result<Option<Command>, String> {
    let only_selected = info.properties.flushes_selected_database;
    let would_empty_queue = matches!(info.role, Role::Flush | Role::SwapDb)
        && (!only_selected || policy.keys.maps_apply)
        && engine.write_behind.may_have_queue().await;
    if !would_empty_queue {
        return Ok(None);
    }
    if let Some(user) = &policy.user {
        user.check(info, args)?;
    }
    let database = (!only_selected).then_some(policy.keys.mapped_database);
    Ok(Some(queue::sparing(&policy.keys.names, database, args)))
}
