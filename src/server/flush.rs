//! FLUSHALL, FLUSHDB and SWAPDB, which must not take the write-behind queue with them.

use super::client::{Client, Hangup};
use super::mapped::Context;
use crate::engine::Engine;
use crate::engine::write_behind::queue;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::Args;

pub(super) async fn would_empty_queue(
    engine: &Engine,
    context: &Context,
    info: &CommandInfo,
) -> bool {
    matches!(info.role, Role::Flush | Role::SwapDb)
        && (info.name != "flushdb" || context.maps_apply)
        && engine.write_behind.may_have_queue().await
}

impl Client {
    /// Sends a script in the command's place, so that it keeps its place in a MULTI too.
    pub(super) async fn run_sparing_queue(
        &mut self,
        context: &Context,
        info: &CommandInfo,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        if let Some(Err(denial)) = context.user.as_ref().map(|user| user.check(info, args)) {
            self.refuse(&denial);
            return Ok(());
        }
        let database = (info.name != "flushdb").then_some(context.mapped_database);
        let script = queue::sparing(&context.names, database, args);
        if self.multi.is_none() {
            return self.run_plain(context, info, script.args()).await;
        }
        self.queue_plain(context, Some(info), script.args()).await;
        Ok(())
    }
}
