//! Plays one round: fresh rows, clients and faults together, then a last look at every copy.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use smallvec::smallvec;

use crate::checker::deadlines::{Conditions, Span};
use crate::checker::history::{
    Action, Answer, Form, History, Map, Operation, Outcome, Route, Rows, STRIDE, Step, Value,
};
use crate::connection::{Connection, value};
use crate::faults::Fault;
use crate::harness::{Sql, eventually};
use crate::round::Round;
use crate::session::Session;
use crate::traffic::{self, unanswered};
use crate::trouble::Trouble;
use crate::workload::{ALIASED, Plan};
use crate::world::World;

/// Pairs of rows in a round, each with its own clients.
pub const GROUPS: i64 = 5;

pub struct Record {
    pub histories: Vec<History>,
    pub conditions: Conditions,
    pub faults: Vec<(Fault, usize, Span)>,
    pub traffic_time: Duration,
    /// Each copy that differs from Postgres once everything is quiet, in words.
    pub left_stale: Vec<(String, String)>,
}

/// The first ids of the pairs of rows that round `number` uses.
pub fn first_ids(number: u64) -> impl Iterator<Item = i64> {
    (0..GROUPS).map(move |group| 2 * (number as i64 * GROUPS + group))
}

pub async fn play<S: Session>(
    world: &World,
    mut rng: Rng,
    plans: &[Plan],
    trouble: Trouble<'_>,
    session: impl Fn(usize) -> S,
) -> Record {
    insert_rows(&Sql::connect(&world.postgres_url).await, plans).await;
    let round = Arc::new(Round::new(world, rng.u64(..), plans));
    let trouble = trouble.cause(world, &round, &mut rng);
    let traffic =
        join_all(plans.iter().map(|&plan| traffic::record(world, &round, plan, &session)));
    let ((), mut histories) = tokio::join!(trouble, traffic);
    let traffic_time = Duration::from_nanos(round.clock.now() as u64);

    let left_stale = settle(world, &round, plans, &mut histories).await;
    let (conditions, faults) = (round.conditions.lock().clone(), round.faults.lock().clone());
    Record { histories, conditions, faults, traffic_time, left_stale }
}

async fn insert_rows(sql: &Sql, plans: &[Plan]) {
    let insert = |rows: Rows, row| {
        let alias =
            if rows.table == ALIASED { format!(", 'alias{}'", rows.id(row)) } else { "".into() };
        format!("INSERT INTO {} VALUES ({}, {STRIDE}{alias});", rows.table, rows.id(row))
    };
    let inserts = plans.iter().flat_map(|plan| [0, 1].map(|row| insert(plan.rows, row)));
    sql.execute(&inserts.collect::<String>()).await;
}

/// Compares every copy with Postgres, and ends each history with a read of Postgres.
async fn settle(
    world: &World,
    round: &Round,
    plans: &[Plan],
    histories: &mut [History],
) -> Vec<(String, String)> {
    let sql = Sql::connect(&world.postgres_url).await;
    let truth = async || join_all(plans.iter().map(|plan| select(&sql, plan.rows))).await;
    let (mut stale, mut rows, mut start) = (Vec::new(), Vec::new(), 0);
    // A write of unknown outcome may still land, which spoils that attempt.
    eventually("the proxies to recover and the rows to rest", async || {
        start = round.clock.now();
        rows = truth().await;
        let Some(found) = stale_copies(world, plans, &rows).await else { return false };
        stale = found;
        rows == truth().await
    })
    .await;
    for (history, values) in histories.iter_mut().zip(rows) {
        let read = |row| Step {
            answer: Answer::Value(values[row]),
            ..Step::new(row, Map::String, Action::Read)
        };
        let asked = unanswered(9, Route::Sql, (Form::Batch, smallvec![read(0), read(1)]), start);
        history.operations.push(Operation {
            end: round.clock.now(),
            outcome: Outcome::Answered,
            ..asked
        });
    }
    stale
}

async fn select(sql: &Sql, rows: Rows) -> [Value; 2] {
    let column = |row| format!("(SELECT v FROM {} WHERE id = {})", rows.table, rows.id(row));
    let values = sql.rows(&format!("SELECT {}, {}", column(0), column(1))).await.remove(0);
    [0, 1].map(|row| values[row].as_ref().map(|value| value.parse().unwrap()))
}

/// `None` while a proxy is not ready to say.
async fn stale_copies(
    world: &World,
    plans: &[Plan],
    truth: &[[Value; 2]],
) -> Option<Vec<(String, String)>> {
    let mut proxies = Vec::new();
    if world.has_proxies() {
        world.wait_until_trusted().await;
        proxies.extend(world.nodes.iter().cloned().map(Connection::new));
        (proxies[0].call("TL.WAIT").await? == "OK").then_some(())?;
        // TL.WAIT may end in a withdrawal, and Redis keeps the copies that nobody uses until the purge.
        world.wait_until_trusted().await;
    } else {
        tokio::time::sleep(2 * crate::strategies::SECOND_DELETE_AFTER).await;
    }
    let mut keys = Vec::new();
    for (plan, values) in plans.iter().zip(truth) {
        for &map in plan.maps() {
            keys.extend([0, 1].map(|row| (plan.rows.key(row, map), map, values[row])));
        }
    }
    let read = |(key, map, _): &(String, Map, Value)| match map {
        Map::Hash => format!("HGET {key} v"),
        _ => format!("GET {key}"),
    };
    let reads: Vec<_> = keys.iter().map(read).collect();
    let redis = world.redis.lock().await;
    let copies = keys.iter().zip(&reads).map(async |(key, read)| {
        (key, "Redis".to_owned(), redis.primary(&key.0).client().await.call(read).await)
    });
    let mut found = join_all(copies).await;
    found.retain(|(.., copy)| !copy.is_nil());
    for (node, proxy) in proxies.iter_mut().enumerate() {
        for (key, reply) in keys.iter().zip(proxy.pipeline(&reads).await?) {
            found.push((key, format!("proxy {node}"), (!reply.is_error()).then_some(reply)?));
        }
    }
    found.retain(|(.., reply)| !(reply.is_nil() && world.is_aside()));
    let stale = found.into_iter().filter_map(|((key, map, due), place, reply)| {
        let (held, due) = (Answer::Value(value(*map, &reply)), Answer::Value(*due));
        (held != due).then(|| (key.clone(), format!("is {held} in {place}, and {due} in Postgres")))
    });
    Some(stale.collect())
}
