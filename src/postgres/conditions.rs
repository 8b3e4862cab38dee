//! Judges the conditions that decide which rows a map has: its `where`, and its table's row
//! policies. The proxy learns only of changes to the row itself, so nothing else may bear on them.

use std::future::poll_fn;

use tokio::time::timeout;
use tokio_postgres::AsyncMessage;

use super::error::DbError;
use super::functions::{Dependence, Function};
use super::node_tree::Uses;
use super::pool::Database;
use super::sql;
use super::statement::{Param, Statement};
use crate::mapping::bind::ConditionCheck;
use crate::mapping::map::Map;
use crate::mapping::table::{Policy, Table};

/// Why a condition may change its mind about a row that has not changed.
enum Cause {
    Clock,
    Table(String),
    Function(Function),
}

pub async fn judge(database: &Database, map: &Map) -> Result<ConditionCheck, DbError> {
    let mut verdict = ConditionCheck::default();
    if map.loads_rows() {
        judge_filter(database, map, &mut verdict).await?;
        judge_policies(database, &map.lookup.relation.table, &mut verdict).await?;
    }
    Ok(verdict)
}

async fn judge_filter(
    database: &Database,
    map: &Map,
    verdict: &mut ConditionCheck,
) -> Result<(), DbError> {
    let Some(filter) = &map.config.filter else { return Ok(()) };
    let table = &map.lookup.relation.table;
    // The line break ends a trailing comment in the filter.
    let select = format!("SELECT FROM {} WHERE ({filter}\n) LIMIT 0", table.sql_name);
    let tried = async {
        database.query(sql::load(&map.lookup, &[], &[])).await?;
        parse_tree(database, &select).await
    };
    let tree = match tried.await {
        Err(error) if error.is_about_the_statement() => {
            verdict.refuse(format!("`where` is not valid SQL here: {error}"));
            return Ok(());
        }
        tree => tree?,
    };
    let mut uses = Uses::of(&tree, &select);
    let Some(own) = uses.relations.iter().position(|&oid| oid == table.oid) else {
        verdict.refuse(
            "Postgres did not say what `where` uses; let the server's notices through to the proxy"
                .to_owned(),
        );
        return Ok(());
    };
    uses.relations.remove(own);
    if let Some(cause) = find_cause(database, &uses, verdict).await? {
        verdict.refuse(format!(
            "`where` cannot be followed: it {}, so a cached row could go stale with no change to \
             itself. {}",
            cause.reason(),
            cause.remedy()
        ));
    }
    Ok(())
}

async fn judge_policies(
    database: &Database,
    table: &Table,
    verdict: &mut ConditionCheck,
) -> Result<(), DbError> {
    let oids: Vec<_> = table.read_policies().map(|policy| policy.oid).collect();
    if oids.is_empty() {
        return Ok(());
    }
    // Not part of the catalog's query, because pg_get_expr waits for a lock on the table.
    let sql = "SELECT oid::int8, pg_get_expr(polqual, polrelid) FROM pg_policy \
               WHERE oid = ANY ($1::oid[])";
    let texts = database.query(Statement::new(sql, vec![Param::oids(&oids)])).await?;
    let text_of = |policy: &Policy| {
        let record = texts.iter().find(|record| record.integer(0) == Some(policy.oid.into()));
        record.and_then(|record| record.text(1)).unwrap_or_default()
    };
    // A row needs only one permissive policy, so `true` makes the others moot.
    let admits_all = table.read_policies().any(|p| p.permissive && text_of(p) == "true");
    for policy in table.read_policies().filter(|policy| !(admits_all && policy.permissive)) {
        let uses = Uses::of(policy.tree.as_deref().unwrap_or_default(), text_of(policy));
        if let Some(cause) = find_cause(database, &uses, verdict).await? {
            verdict.refuse(format!(
                "row policy {} of {} cannot be followed: it {}, so a cached row could go stale with \
                 no change to itself. Give the role {} BYPASSRLS, or policies of its own that read \
                 only the row. {}",
                policy.sql_name,
                table.sql_name,
                cause.reason(),
                table.sql_role,
                cause.remedy()
            ));
        }
    }
    Ok(())
}

/// Also notes the user's functions in `verdict`, since they may be replaced.
async fn find_cause(
    database: &Database,
    uses: &Uses,
    verdict: &mut ConditionCheck,
) -> Result<Option<Cause>, DbError> {
    let functions = Function::describe(database, &uses.functions).await?;
    let of_the_user = functions.iter().filter(|function| !function.is_built_in());
    verdict.functions.extend(of_the_user.map(|function| function.version));
    if !uses.relations.is_empty() {
        let sql =
            "SELECT string_agg(DISTINCT oid::regclass::text, ', ') FROM unnest($1::oid[]) AS oid";
        let found = database.query(Statement::new(sql, vec![Param::oids(&uses.relations)])).await?;
        let names = found.first().and_then(|record| record.text(0)).unwrap_or_default();
        return Ok(Some(Cause::Table(names.to_owned())));
    }
    if uses.clock {
        return Ok(Some(Cause::Clock));
    }
    let is_unsteady = |function: &Function| !matches!(function.depends_on, Dependence::Arguments);
    Ok(functions.into_iter().find(is_unsteady).map(Cause::Function))
}

impl Cause {
    fn reason(&self) -> String {
        match self {
            Self::Clock => "depends on the time".to_owned(),
            Self::Table(names) => format!("reads {names} in a subquery"),
            Self::Function(Function { name, depends_on, .. }) => match depends_on {
                Dependence::Clock => format!("depends on the time, through {name}()"),
                Dependence::Table(table) => {
                    format!("calls {name}(), which reads the table {table}")
                }
                Dependence::Unknown { declared } => {
                    format!("calls {name}(), which is {declared} and so may read tables or vary")
                }
                Dependence::Arguments => format!("calls {name}()"),
            },
        }
    }

    fn remedy(&self) -> &'static str {
        match self {
            Self::Clock | Self::Function(Function { depends_on: Dependence::Clock, .. }) => {
                "For rows that end at a time, set `expires_at_column` instead"
            }
            Self::Function(function @ Function { depends_on: Dependence::Unknown { .. }, .. })
                if !function.is_built_in() =>
            {
                "Declare the function IMMUTABLE if only its arguments decide its result, or else \
                 keep the answer in a column of the row"
            }
            _ => {
                "Keep the answer in a column of the row, or use mode = \"aside\" with `also_evict_on`"
            }
        }
    }
}

/// Has Postgres print the statement's tree as a notice, which takes no privilege and creates
/// nothing. It is empty if no such notice came.
async fn parse_tree(database: &Database, select: &str) -> Result<String, DbError> {
    let ask = async {
        let (client, mut connection) = database.connect().await?;
        let send = async move {
            let begin = "BEGIN READ ONLY; SET LOCAL client_min_messages = log; \
                         SET LOCAL debug_pretty_print = off; SET LOCAL debug_print_parse = on";
            client.batch_execute(begin).await?;
            let outcome = client.query_typed(select, &[]).await;
            client.batch_execute("ROLLBACK").await?;
            outcome
        };
        // This ends when `send` drops the client.
        let listen = async {
            let mut tree = None;
            while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await
            {
                if let AsyncMessage::Notice(notice) = message
                    && let Some(detail) = notice.detail().filter(|text| text.starts_with("{QUERY"))
                {
                    tree.get_or_insert_with(|| detail.to_owned());
                }
            }
            drop(connection);
            tree
        };
        let (outcome, tree) = tokio::join!(send, listen);
        outcome?;
        Ok(tree.unwrap_or_default())
    };
    timeout(database.timeout, ask).await.map_err(|_| DbError::timed_out())?
}
