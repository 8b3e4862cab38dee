//! Write-through: commands from any clients become one Postgres transaction.

mod attempt;
mod batch;
mod job;
mod plan;
mod queue;
mod timing;

use std::sync::Arc;

use metrics::histogram;

use self::batch::{Batch, BatchContext};
use self::job::Job;
use crate::engine::outcome::Outcome;
use crate::failure::Failure;
use crate::mapping::group::AtomicGroup;
use crate::mapping::schema::Schema;
use crate::resp::Protocol;
use crate::rows::LiveSchema;
use crate::rows::transaction::Transactions;

pub struct WriteThrough(Arc<BatchContext>);

impl WriteThrough {
    pub fn new(transactions: &Arc<Transactions>, schema: &Arc<LiveSchema>) -> Self {
        Self(Arc::new(BatchContext {
            queue: Default::default(),
            transactions: transactions.clone(),
            schema: schema.clone(),
            latency: histogram!("throughline_write_duration_seconds"),
        }))
    }

    pub fn start(&self, pool_size: usize) {
        let context = self.0.clone();
        tokio::spawn(async move {
            let run = |reservation, jobs| {
                _ = tokio::spawn(Batch::run(context.clone(), reservation, jobs))
            };
            context.queue.dispatch(pool_size, run).await;
        });
    }

    /// Commits the groups in order, and returns an outcome for each.
    pub async fn write(
        &self,
        schema: Arc<Schema>,
        groups: Vec<AtomicGroup>,
        protocol: Protocol,
    ) -> Vec<Outcome> {
        let (count, transactions) = (groups.len(), &self.0.transactions);
        let marked: Vec<_> = groups.iter().flat_map(AtomicGroup::marked_keys).collect();
        transactions.marks.await_sql_writes(&marked).await;
        let (job, outcomes) = Job::new(schema, groups, protocol, transactions.database.timeout);
        self.0.queue.push(job);
        outcomes.await.unwrap_or_else(|_| {
            vec![Outcome::Failed(Failure::outcome_unknown("shutting down")); count]
        })
    }
}
