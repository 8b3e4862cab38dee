//! CLIENT TRACKING of mapped keys.

use super::client::{Client, Hangup};
use super::own::Expect;
use crate::mapping::unit::{Reach, Unit};

impl Client {
    /// Has Redis track the keys that a unit is about to read, by sending it the same reads.
    pub(super) async fn track(&mut self, unit: &Unit) -> Result<(), Hangup> {
        let reads =
            unit.steps.iter().filter(|step| self.tracking && step.reach() == Reach::Nothing);
        let reads: Vec<_> = reads.collect();
        let Some((last, earlier)) = reads.split_last() else { return Ok(()) };
        let cache = self.shared.cache.clone();
        // A fill after this point would invalidate the very read that caused it.
        let rows = reads.iter().flat_map(|step| &step.keys).filter(|key| key.map.loads_rows());
        let rows: Vec<_> = rows.map(Into::into).collect();
        cache.read(&rows, &[]).await;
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
                cache.track(key, &args[position]);
            }
        }
        Ok(())
    }
}
