//! CLIENT TRACKING of mapped keys.

use super::client::{Client, Hangup};
use super::own::Expect;
use crate::engine::aside::AsideCommand;
use crate::mapping::map::Key;
use crate::mapping::unit::{Reach, Unit};
use crate::redis::commands::Role;

impl Client {
    /// Has Redis track the keys that a unit is about to read, by sending it the same reads.
    pub(super) async fn track(&mut self, unit: &Unit) -> Result<(), Hangup> {
        let reads =
            unit.steps.iter().filter(|step| self.tracking && step.reach() == Reach::Nothing);
        let reads: Vec<_> = reads.collect();
        let Some((last, earlier)) = reads.split_last() else { return Ok(()) };
        let engine = self.shared.engine.clone();
        // A fill after this point would invalidate the very read that caused it.
        let rows: Vec<_> = reads.iter().flat_map(|step| &step.keys).map(Into::into).collect();
        engine.read(&rows, &[], &self.misses).await;
        // All in one write, so that no invalidation comes between them and overtakes the reply.
        if let Some(own) = &mut self.own {
            let caching = self.caching.as_deref();
            for command in earlier.iter().flat_map(|step| [caching, Some(&step.command)]).flatten()
            {
                own.send(command.args().bytes(), Expect::MUTED);
            }
            caching.inspect(|command| own.send(command.args().bytes(), Expect::MUTED));
        }
        let _ = self.ask_own(last.command.args().bytes()).await?;
        for step in reads {
            let args = step.command.args();
            for (key, position) in step.keys.iter().zip(step.op.key_positions(args.len())) {
                engine.tracking.track(key, &args[position]);
            }
        }
        Ok(())
    }

    /// The same for a read of `aside` keys, which runs on another connection than the client's own.
    pub(super) async fn track_aside(&mut self, read: &AsideCommand<'_>) -> Result<(), Hangup> {
        if !self.tracking || !read.info.read_only || read.info.role == Role::Script {
            return Ok(());
        }
        if let Some((own, caching)) = self.own.as_mut().zip(self.caching.as_deref()) {
            own.send(caching.args().bytes(), Expect::MUTED);
        }
        let _ = self.ask_own(read.as_sent().bytes()).await?;
        for key in &read.keys {
            if let Ok(map) = &key.route.map {
                let spelling = &read.as_sent()[key.position];
                self.shared
                    .engine
                    .tracking
                    .track(&Key { map: map.clone(), name: key.name.clone() }, spelling);
            }
        }
        Ok(())
    }
}
