//! Reads the catalog, and binds the maps to it.

use std::collections::HashMap;

use bytes::Bytes;

use super::statement::{Param, Statement};
use super::{Database, DbError, sql};
use crate::config::{Config, TableName};
use crate::mapping::bind::{Tables, bind, table_names};
use crate::mapping::schema::Schema;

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

    /// Binds the maps, and has Postgres try each `where`, which only it can judge.
    pub async fn bind(&self, database: &Database, config: &Config) -> Result<Schema, DbError> {
        let tables = self.tables(&table_names(&config.maps))?;
        let mut refused = HashMap::new();
        let schema = bind(config, &tables, &refused);
        for (position, route) in schema.routes.iter().enumerate() {
            let Some(map) = route.map.as_ref().ok().filter(|map| map.config.filter.is_some())
            else {
                continue;
            };
            match database.query(sql::load(&map.lookup, &[], &[])).await {
                Err(error) if error.is_about_the_statement() => {
                    refused.insert(position, format!("`where` is not valid SQL here: {error}"));
                }
                result => drop(result?),
            }
        }
        Ok(if refused.is_empty() { schema } else { bind(config, &tables, &refused) })
    }
}
