//! Reads and records which parts have landed.

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use super::table::TABLE;
use crate::engine::write_behind::part::PartId;
use crate::postgres::statement::{Param, Statement};
use crate::postgres::{Database, DbError, Session};
use crate::store::Names;

/// For each queue. A proxy starts a series when it first writes on a new connection to Redis.
const MAX_SERIES: usize = 10_000;

/// The ids in the parameters, as ranges for each series.
const GIVEN: &str =
    "SELECT series, range_agg(int8range(number::int8, number::int8, '[]')) AS numbers
    FROM ROWS FROM (unnest($1), unnest($2)) AS id(series, number) GROUP BY series";

/// Those of some parts that have landed.
#[derive(Default)]
pub struct Landed(HashMap<Bytes, Vec<std::ops::Range<i64>>>);

impl Landed {
    /// The session must hold the drainers' lock.
    pub async fn among(ids: &[PartId], session: &mut Session) -> Result<Self, DbError> {
        let mut landed = Self::default();
        if ids.is_empty() {
            return Ok(landed);
        }
        let sql = format!(
            "SELECT series, lower(span), upper(span) FROM ({GIVEN}) AS given
             JOIN {TABLE} USING (series), unnest(landed.numbers * given.numbers) AS span"
        );
        let results = session.run(&[Statement::new(sql, params(ids))]).await?;
        for record in results.iter().flatten() {
            let span = record.integer(1).unwrap_or(0)..record.integer(2).unwrap_or(0);
            landed.0.entry(record.bytes(0).unwrap_or_default()).or_default().push(span);
        }
        Ok(landed)
    }

    pub fn contains(&self, id: &PartId) -> bool {
        self.0.get(&id.series).is_some_and(|spans| spans.iter().any(|s| s.contains(&id.number)))
    }
}

/// Notes that the parts have landed. A new series pushes out the one that was used longest ago.
pub fn record(ids: &[PartId], names: &Names) -> Statement {
    let sql = format!(
        "WITH noted AS (
            INSERT INTO {TABLE} (series, queue, numbers, used_at)
            SELECT series, $3[1], numbers, now() FROM ({GIVEN}) AS given
            ON CONFLICT (series) DO UPDATE
            SET numbers = landed.numbers + excluded.numbers, used_at = excluded.used_at)
        DELETE FROM {TABLE}
        WHERE EXISTS (SELECT FROM ({GIVEN}) AS given
                      WHERE NOT EXISTS (SELECT FROM {TABLE} WHERE series = given.series))
        AND series IN (SELECT series FROM {TABLE} WHERE queue = $3[1] AND series <> ALL ($1)
                       ORDER BY used_at DESC OFFSET {})",
        MAX_SERIES - 1
    );
    let mut params = params(ids);
    params.push(Param::one(&names.channel));
    Statement::new(sql, params)
}

/// The same in a transaction of its own, for parts that were rejected.
pub async fn record_alone(
    database: &Database,
    ids: &[PartId],
    names: &Names,
) -> Result<(), DbError> {
    let mut session = database.session(Instant::now() + database.timeout).await?;
    let begin = database.begin("ISOLATION LEVEL READ COMMITTED", "");
    session.run(&[begin, record(ids, names), Statement::command("COMMIT")]).await.map(drop)
}

fn params(ids: &[PartId]) -> Vec<Param> {
    vec![
        Param::text(ids.iter().map(|id| Some(id.series.clone()))),
        Param::text(ids.iter().map(|id| Some(id.number.to_string().into()))),
    ]
}
