//! Write-through: commands from any clients become one Postgres transaction.

mod attempt;
mod batch;
mod job;
mod pace;
mod plan;
mod queue;

use std::sync::Arc;

use metrics::histogram;

use self::batch::{Batch, Writing};
use self::job::Job;
use crate::failure::Failure;
use crate::mapping::schema::Schema;
use crate::mapping::unit::Unit;
use crate::resp::Protocol;
use crate::rows::LiveSchema;
use crate::rows::transaction::Transactions;

pub struct WriteThrough(Arc<Writing>);

impl WriteThrough {
    pub fn new(transactions: &Arc<Transactions>, schema: &Arc<LiveSchema>) -> Self {
        Self(Arc::new(Writing {
            queue: Default::default(),
            transactions: transactions.clone(),
            schema: schema.clone(),
            latency: histogram!("throughline_write_duration_seconds"),
        }))
    }

    pub fn start(&self, pool_size: usize) {
        let writing = self.0.clone();
        tokio::spawn(async move {
            let run = |claim, jobs| _ = tokio::spawn(Batch::run(writing.clone(), claim, jobs));
            writing.queue.dispatch(pool_size, run).await;
        });
    }

    /// Commits the units in order, and returns their replies.
    pub async fn write(
        &self,
        schema: Arc<Schema>,
        units: Vec<Unit>,
        protocol: Protocol,
    ) -> Vec<u8> {
        let (count, transactions) = (units.len(), &self.0.transactions);
        let marked: Vec<_> = units.iter().flat_map(Unit::marked_keys).collect();
        transactions.marks.await_sql_writes(&marked).await;
        let (job, replies) = Job::new(schema, units, protocol, transactions.database.timeout);
        self.0.queue.push(job);
        replies
            .await
            .unwrap_or_else(|_| Failure::outcome_unknown("shutting down").encode().repeat(count))
    }
}
