//! Parts a unit into its commands on `aside` keys and those on rows, and joins their replies.

use std::sync::Arc;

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
    /// Commands on rows go first, since they can still call a transaction off.
    pub(in crate::cache) async fn execute_aside(
        &self,
        schema: Arc<Schema>,
        Unit { steps, watched, is_multi }: Unit,
        protocol: Protocol,
    ) -> Vec<u8> {
        if let ([step], false) = (&steps[..], is_multi)
            && step.op.name == "getex"
            && let Some(reply) = self.getex(step, protocol).await
        {
            return reply;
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
