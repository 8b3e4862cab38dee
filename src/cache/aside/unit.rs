//! Parts a unit into its commands on `aside` keys and those on rows, and joins their replies.

use std::sync::Arc;

use futures_util::future::join_all;

use super::is_aside;
use crate::cache::Cache;
use crate::mapping::ops::Kind;
use crate::mapping::schema::Schema;
use crate::mapping::unit::{Step, Unit};
use crate::resp::{Protocol, Writer, elements};

impl Unit {
    /// Reads alone, or evictions alone, take the same way as those of other maps.
    pub(in crate::cache) fn edits_aside_keys(&self) -> bool {
        let all = |test: fn(&Step) -> bool| self.steps.iter().all(test);
        let reads = |step: &Step| matches!(step.op.kind, Kind::Read | Kind::ReadExpiry);
        let evicts = |step: &Step| matches!(step.op.name, "del" | "unlink");
        self.keys().any(|key| is_aside(&key.map))
            && (self.needs_transaction() || !all(reads) && !all(evicts))
    }
}

impl Cache {
    /// Runs commands of a pipeline that are all GETEX or all stores, each of other keys.
    pub async fn run_aside(&self, steps: &[Step], protocol: Protocol) -> Vec<u8> {
        let edit = async |steps: &[Step]| match self.edit_aside(steps, protocol).await {
            Ok(replies) => replies.concat(),
            Err(failure) => {
                let mut reply = Vec::new();
                Writer::new(&mut reply, protocol).error(&failure.0);
                reply.repeat(steps.len())
            }
        };
        let mut replies = Vec::new();
        if steps.iter().all(|step| step.op.kind == Kind::Expire) {
            let reading: Vec<_> = steps.iter().map(|step| self.getex(step, protocol)).collect();
            for (step, reply) in steps.chunks(1).zip(join_all(reading).await) {
                replies.extend(match reply {
                    Some(reply) => reply,
                    None => edit(step).await,
                });
            }
            return replies;
        }
        // The shards of a Cluster would take them in another order.
        let together = if self.endpoint.cluster.is_some() { 1 } else { steps.len() };
        for steps in steps.chunks(together) {
            replies.extend(edit(steps).await);
        }
        replies
    }

    /// Commands on rows go first, since they can still call a transaction off.
    pub(in crate::cache) async fn execute_aside(
        &self,
        schema: Arc<Schema>,
        Unit { steps, watched, is_multi }: Unit,
        protocol: Protocol,
    ) -> Vec<u8> {
        if !is_multi && steps.iter().all(|step| step.op.name == "getex") {
            return self.run_aside(&steps, protocol).await;
        }
        let mut reply = Vec::new();
        let mut out = Writer::new(&mut reply, protocol);
        let on_aside = |step: &Step| step.keys.iter().any(|key| is_aside(&key.map));
        let mixed = |step: &&Step| on_aside(step) && step.keys.iter().any(|k| !is_aside(&k.map));
        if let Some(Step { op, .. }) = steps.iter().find(mixed) {
            out.error(&format!("ERR '{}' cannot mix aside keys and rows here; split it", op.name));
            return reply;
        }
        let order: Vec<_> = steps.iter().map(on_aside).collect();
        let (aside, steps): (Vec<_>, Vec<_>) = steps.into_iter().partition(on_aside);
        let rest = Unit { steps, watched, is_multi };
        let mut rows = b"*0\r\n".to_vec();
        if rest.keys().next().is_some() {
            rows = Box::pin(self.execute(schema, rest, protocol)).await;
        }
        let Some(mut rows) = elements(&rows).map(Vec::into_iter) else { return rows };
        let mut aside = self.edit_aside(&aside, protocol).await.map(Vec::into_iter);
        if is_multi {
            out.array(order.len());
        }
        for on_aside in order {
            match (on_aside, &mut aside) {
                (false, _) => out.raw(rows.next().unwrap_or_default()),
                (true, Ok(replies)) => out.raw(&replies.next().unwrap_or_default()),
                (true, Err(failure)) => out.error(&failure.0),
            }
        }
        reply
    }
}
