//! Postgres streams a commit before queries can see it. A key dropped in between would be filled
//! with the old row again, and stay so.

use crate::postgres::statement::Statement;
use crate::postgres::{Database, DbError};

#[derive(Debug)]
pub struct Snapshot {
    xmin: u64,
    xmax: u64,
    running: Vec<u64>,
}

impl Snapshot {
    pub async fn take(database: &Database) -> Result<Self, DbError> {
        let text = single_text(database, "SELECT pg_current_snapshot()::text").await?;
        Self::parse(&text).ok_or_else(|| DbError::unavailable(format!("an odd snapshot: {text}")))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut numbers =
            text.split([':', ',']).filter(|part| !part.is_empty()).map(|part| part.parse().ok());
        Some(Self {
            xmin: numbers.next()??,
            xmax: numbers.next()??,
            running: numbers.collect::<Option<_>>()?,
        })
    }

    /// The stream gives only the low half of a transaction's number, which wraps around.
    pub fn shows(&self, xid: u32) -> bool {
        let offset = i64::from(xid.wrapping_sub(self.xmax as u32) as i32);
        offset < 0 && self.running.binary_search(&self.xmax.wrapping_add_signed(offset)).is_err()
    }

    pub fn has_passed(&self, horizon: Horizon) -> bool {
        self.xmin > horizon.0
    }
}

/// Later than every transaction that had written anything when it was taken.
#[derive(Clone, Copy)]
pub struct Horizon(u64);

impl Horizon {
    pub async fn take(database: &Database) -> Result<Self, DbError> {
        let sql =
            "SELECT pg_current_xact_id()::text, set_config('synchronous_commit', 'local', true)";
        let xid = single_text(database, sql).await?.parse();
        xid.map(Self).map_err(|_| DbError::unavailable("an odd transaction number"))
    }
}

async fn single_text(database: &Database, sql: &'static str) -> Result<String, DbError> {
    let records = database.query(Statement::new(sql, Vec::new())).await?;
    Ok(records.first().and_then(|record| record.text(0)).unwrap_or_default().to_owned())
}

#[cfg(test)]
mod tests {
    use super::Snapshot;

    #[test]
    fn visibility_holds_across_wraparound() {
        let snapshot = Snapshot::parse("4294967290:4294967300:4294967290,4294967299").unwrap();
        let shown = [4294967289, 4294967290, 4294967295, 3, 4, 5].map(|xid| snapshot.shows(xid));
        assert_eq!(shown, [true, false, true, false, false, false]);
    }
}
