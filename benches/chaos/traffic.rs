//! Runs the clients of one pair of rows, and records what they see.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::smallvec;
use tokio::task::JoinSet;

use crate::checker::history::{
    Action, Answer, Form, History, Operation, Outcome, Route, Rows, Step, Time,
};
use crate::clock::sleep_ms;
use crate::connection::Connection;
use crate::harness::Sql;
use crate::node::NODES;
use crate::round::Round;
use crate::session::Session;
use crate::workload::{Generator, Plan, Request, SqlWriter};
use crate::world::World;

const CLIENTS: usize = 2 * NODES;
/// After a failure.
const BACK_OFF_MS: u64 = 30;
/// The write budget arrives in bursts, so that writers collide.
const BURST: Time = 50_000_000;

struct Group {
    plan: Plan,
    round: Arc<Round>,
    /// Each node has its share of the budget, or the fastest would make all the writes.
    writes: [AtomicU64; NODES],
}

pub async fn record<S: Session>(
    world: &World,
    round: &Arc<Round>,
    plan: Plan,
    session: &impl Fn(usize) -> S,
) -> History {
    let group = Arc::new(Group { plan, round: round.clone(), writes: Default::default() });
    let mut clients = JoinSet::new();
    for client in 0..CLIENTS {
        clients.spawn(group.clone().run_client(client, session(client % NODES)));
    }
    if let Some(writer) = plan.sql_writer {
        let proxy = Connection::new(world.nodes[plan.rows.first_id as usize % NODES].clone());
        clients.spawn(group.run_sql_writer(writer, world.postgres_url.clone(), proxy));
    }
    History { rows: plan.rows, operations: clients.join_all().await.concat() }
}

pub fn unanswered(client: usize, route: Route, (form, steps): Request, call: Time) -> Operation {
    Operation { client, route, form, steps, call, end: call, outcome: Outcome::Unknown }
}

impl Group {
    fn generator(&self, client: usize) -> Generator {
        let stream = self.plan.rows.first_id as u64 * 16 + client as u64;
        Generator::new(self.plan, client, self.round.seed.rotate_left(32) ^ stream)
    }

    fn is_silent(&self) -> bool {
        self.plan.silent_after_strikes.is_some_and(|strikes| self.round.strikes() >= strikes)
    }

    fn claim_write(&self, node: usize) -> bool {
        let elapsed = (self.round.clock.now() / BURST + 1) * BURST;
        let budget = self.plan.writes_a_second * (elapsed / 1_000_000) as u64 / 1000;
        let share = (budget + node as u64) / NODES as u64;
        let spend = |writes| (writes < share).then_some(writes + 1);
        !self.is_silent()
            && self.writes[node].try_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok()
    }

    async fn run_client(
        self: Arc<Self>,
        client: usize,
        mut session: impl Session,
    ) -> Vec<Operation> {
        let (mut generator, clock) = (self.generator(client), self.round.clock);
        let mut operations = Vec::new();
        while !self.round.is_over() {
            if !session.connect().await {
                sleep_ms(BACK_OFF_MS).await;
                continue;
            }
            let requests = generator.pipeline(|| self.claim_write(client % NODES));
            let (first, call, route) = (operations.len(), clock.now(), Route::Node(client % NODES));
            operations
                .extend(requests.into_iter().map(|asked| unanswered(client, route, asked, call)));
            let pipeline = &mut operations[first..];
            session.perform(self.plan.rows, pipeline, clock).await;
            for step in pipeline.iter().flat_map(|operation| &operation.steps) {
                if let Answer::Value(value) = step.answer {
                    generator.last_seen[step.row] = value;
                }
            }
            if pipeline.iter().any(has_failed) {
                sleep_ms(BACK_OFF_MS).await;
            }
        }
        operations
    }

    async fn run_sql_writer(
        self: Arc<Self>,
        writer: SqlWriter,
        url: String,
        mut proxy: Connection,
    ) -> Vec<Operation> {
        let (mut generator, clock) = (self.generator(CLIENTS), self.round.clock);
        let (mut operations, mut session) = (Vec::new(), None);
        while !self.round.is_over() && !self.is_silent() {
            sleep_ms(generator.rng.u64(..20)).await;
            let Some(sql) = session.take() else {
                session = Sql::try_connect(&url).await.ok();
                continue;
            };
            let request = (Form::Single, smallvec![generator.sql_write()]);
            let operation =
                operations.push_mut(unanswered(CLIENTS, Route::Sql, request, clock.now()));
            let Ok(answer) = write_in_sql(&sql, self.plan.rows, operation.steps[0]).await else {
                continue;
            };
            operation.steps[0].answer = answer;
            (operation.end, operation.outcome, session) =
                (clock.now(), Outcome::Answered, Some(sql));

            let start = clock.now();
            if writer.waits && proxy.call("TL.WAIT 1500").await.is_some_and(|ok| ok == "OK") {
                self.round.conditions.lock().waits.push(clock.since(start));
            }
        }
        operations
    }
}

/// Any error but the one that a deliberately invalid write has earned.
pub fn has_failed(operation: &Operation) -> bool {
    match operation.outcome {
        Outcome::Answered => false,
        Outcome::Refused => !matches!(operation.steps[0].action, Action::Set(..0)),
        Outcome::Unknown => true,
    }
}

async fn write_in_sql(sql: &Sql, rows: Rows, step: Step) -> Result<Answer, tokio_postgres::Error> {
    let (table, id) = (rows.table, rows.id(step.row));
    let Action::Set(value) = step.action else {
        let delete = format!("DELETE FROM {table} WHERE id = $1");
        return Ok(Answer::Applied(sql.client.execute(&delete, &[&id]).await? == 1));
    };
    let upsert = format!(
        "INSERT INTO {table} (id, v) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET v = $2"
    );
    sql.client.execute(&upsert, &[&id, &value]).await?;
    Ok(Answer::Silent)
}
