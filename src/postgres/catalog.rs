//! Reads the catalog, and binds the maps to it.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;

use super::conditions;
use super::error::DbError;
use super::pool::Database;
use super::statement::{Param, Statement};
use crate::config::{Config, TableName};
use crate::mapping::bind::{ConditionCheck, Tables, bind, table_names};
use crate::mapping::schema::Schema;
use crate::mapping::table::Table;

/// The mapped tables as they were described. Two are equal if no DDL came between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Catalog(Vec<(usize, Bytes)>);

impl Catalog {
    pub async fn read(database: &Database, config: &Config) -> Result<Self, DbError> {
        Self::of(database, &table_names(&config.maps), &config.postgres.publication).await
    }

    pub async fn of(
        database: &Database,
        names: &[&TableName],
        publication: &str,
    ) -> Result<Self, DbError> {
        let text = |text: &String| Bytes::from(text.clone());
        let params = vec![
            Param::text(names.iter().map(|table| table.schema.as_ref().map(text))),
            Param::text(names.iter().map(|table| Some(text(&table.name)))),
            Param::one(publication),
        ];
        let rows = database.query(Statement::new(include_str!("catalog.sql"), params)).await?;
        Ok(Self(rows.iter().filter_map(|row| Some((row.ordinal(), row.bytes(1)?))).collect()))
    }

    /// `names` are the ones that it was read with.
    pub fn tables(&self, names: &[&TableName]) -> Result<Tables, DbError> {
        let parse = |(nth, json): &(usize, Bytes)| {
            let table = serde_json::from_slice(json);
            let table =
                table.map_err(|e| DbError::unavailable(format!("odd catalog entry: {e}")))?;
            Ok((names[*nth].clone(), table))
        };
        self.0.iter().map(parse).collect()
    }

    /// What an open session may not notice a change of: it keeps the settings that it began with,
    /// and its prepared statements keep their literals' values and the policies that applied.
    pub fn fixed_in_sessions(&self) -> BTreeSet<String> {
        let mut facts = BTreeSet::new();
        for table in
            self.0.iter().filter_map(|(_, json)| serde_json::from_slice::<Table>(json).ok())
        {
            facts.extend(table.policies.iter().flatten().map(|policy| policy.oid.to_string()));
            facts.extend([table.time_zone, table.settings, table.login_settings]);
        }
        facts
    }

    /// Binds the maps, and has Postgres judge each `where` and row policy, which only it can.
    pub async fn bind(&self, database: &Database, config: &Config) -> Result<Schema, DbError> {
        let tables = self.tables(&table_names(&config.maps))?;
        let mut verdicts = HashMap::new();
        let schema = bind(config, &tables, &verdicts);
        for (position, route) in schema.routes.iter().enumerate() {
            let Ok(map) = &route.map else { continue };
            let verdict = conditions::judge(database, map).await?;
            if verdict != ConditionCheck::default() {
                verdicts.insert(position, verdict);
            }
        }
        Ok(if verdicts.is_empty() { schema } else { bind(config, &tables, &verdicts) })
    }
}
