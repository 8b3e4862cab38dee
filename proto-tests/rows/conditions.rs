//! A `where` or a row policy is accepted only if nothing but the row decides it.

use super::{map, read_through, write_through};
use crate::harness::{ProxyConfig, Stack, USERS};
use crate::pair::{catch_up, warm};

const SCHEMA: &str = "
    CREATE TYPE status AS ENUM ('today', 'gone');
    ALTER TABLE users ADD status status DEFAULT 'today', ADD at timestamptz DEFAULT '2024-03-01',
        ADD tags text[] DEFAULT '{a}', ADD doc jsonb DEFAULT '{\"on\": true}';
    CREATE TABLE banned (id bigint);
    CREATE VIEW blocked AS SELECT id FROM banned;
    CREATE FUNCTION is_banned(bigint) RETURNS bool STABLE LANGUAGE sql AS 'SELECT $1 IN (TABLE banned)';
    CREATE OPERATOR !!! (RIGHTARG = bigint, FUNCTION = is_banned);
    CREATE FUNCTION liar(bigint) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS
        'BEGIN RETURN EXISTS (SELECT FROM public.banned WHERE id = $1); END';
    CREATE FUNCTION is_small(bigint) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT $1 < 3';
    CREATE PUBLICATION throughline FOR TABLE users;";

/// The role `reader` owns nothing, and may create nothing, not even a temporary table.
async fn stack() -> Stack {
    let stack = Stack::start(&format!("{USERS}{SCHEMA}")).await;
    let role = "CREATE ROLE reader LOGIN REPLICATION; GRANT ALL ON ALL TABLES IN SCHEMA public TO reader;
                REVOKE TEMP ON DATABASE shop FROM PUBLIC; REVOKE CREATE ON SCHEMA public FROM PUBLIC;
                GRANT CREATE ON SCHEMA public TO app; ALTER ROLE reader SET app.tenant = 'ada'";
    stack.postgres.admin().await.execute(role).await;
    stack
}

fn as_reader(stack: &Stack, maps: &str) -> ProxyConfig {
    stack.proxy(maps).set("postgres.url", stack.postgres.url_for("reader", "shop"))
}

fn names() -> String {
    read_through("name:<id>", "users", "string = 'name'")
}

fn filtered(nth: usize, filter: &str) -> String {
    read_through(
        &format!("f{nth}:<id>"),
        "users",
        &format!("string = 'name'; where = \"{filter}\""),
    )
}

#[tokio::test]
async fn a_where_that_cannot_be_followed_is_refused_with_the_reason_and_the_remedy() {
    let stack = stack().await;
    let (time, column) = ("expires_at_column", "a column of the row");
    let cases = [
        ("id NOT IN (SELECT id FROM banned)", "reads banned", column),
        ("NOT EXISTS (SELECT FROM blocked b WHERE b.id = users.id)", "reads blocked", column),
        ("id < (SELECT max(id) FROM users)", "reads users", column),
        ("at < now()", "the time, through now()", time),
        ("at < clock_timestamp()", "the time", time),
        ("at < CURRENT_TIMESTAMP", "the time", time),
        ("at::date < current_date", "the time", time),
        ("age(at) > '1 day'", "the time", time),
        ("at < 'now'", "the time", time),
        ("at < date 'Today'", "the time", time),
        ("at < 'now'::text::timestamptz", "the time", time),
        ("random() < 2", "random(), which is VOLATILE", column),
        ("NOT is_banned(id)", "is_banned(), which is STABLE", "IMMUTABLE"),
        ("NOT (!!! id)", "is_banned(), which is STABLE", "IMMUTABLE"),
        ("NOT liar(id)", "reads the table banned", column),
        ("table_to_xml('banned', true, true, '') IS NOT NULL", "table_to_xml()", column),
    ];
    let maps: String = cases.iter().enumerate().map(|(nth, case)| filtered(nth, case.0)).collect();
    let config = as_reader(&stack, &maps);
    let checked = config.run("check").await;
    assert_eq!(checked.code, Some(2), "{}", checked.output());
    for output in [checked.output(), config.expect_exit_2().await.output()] {
        for (nth, (filter, reason, remedy)) in cases.iter().enumerate() {
            let line = output.lines().find(|line| line.contains(&format!("'f{nth}:<id>'")));
            let is_explained = line.is_some_and(|l| l.contains(reason) && l.contains(remedy));
            assert!(is_explained, "{filter}: {line:?}");
        }
    }
}

#[tokio::test]
async fn a_where_that_reads_only_the_row_is_accepted() {
    let stack = stack().await;
    let filters = [
        "email IS NOT NULL -- until now()",
        "status = 'today' AND at > '2024-01-01'",
        "status::text IN ('today', 'now()')",
        "at > date '2024-01-01' AND at + interval '1 day' > at AND at::date <> '2020-01-01'",
        "extract(year FROM at) = 2024 AND date_trunc('day', at) <= at AND to_char(at, 'YY') = '24'",
        "lower(email) LIKE '%@example.com' AND name ~ '^a' AND coalesce(visits, 0) >= 0",
        "concat(name, id) = 'ada1' AND name || id = format('%s1', name)",
        "(doc ->> 'on')::bool AND doc ? 'on' AND 'a' = ANY (tags)",
        "EXISTS (SELECT FROM unnest(tags) AS tag WHERE tag = 'a')",
        "name = (SELECT current_setting('app.tenant')) AND name <> current_user",
        "to_tsvector(name) @@ to_tsquery('ada')",
        "is_small(id)",
    ];
    let maps: String =
        filters.iter().enumerate().map(|(nth, filter)| filtered(nth, filter)).collect();
    let proxy = as_reader(&stack, &maps).start().await;
    for nth in 0..filters.len() {
        warm(&stack, &proxy, &format!("f{nth}:1"), "ada").await;
    }
}

#[tokio::test]
async fn replacing_a_function_that_a_where_calls_shows() {
    let stack = stack().await;
    let proxy = as_reader(&stack, &filtered(0, "is_small(id)")).start().await;
    warm(&stack, &proxy, "f0:2", "bob").await;
    let replace = "CREATE OR REPLACE FUNCTION is_small(bigint) RETURNS bool IMMUTABLE LANGUAGE sql \
                   AS 'SELECT $1 < 2'";
    stack.sql.execute(replace).await;
    catch_up(&proxy).await;
    proxy.call("GET f0:2").await.assert_nil();

    warm(&stack, &proxy, "f0:1", "ada").await;
    stack.sql.execute("ALTER FUNCTION is_small STABLE").await;
    catch_up(&proxy).await;
    proxy.call("GET f0:1").await.assert_error("STABLE");
    stack.sql.execute(replace).await;
    proxy.wait_until_trusted().await;
    warm(&stack, &proxy, "f0:1", "ada").await;
}

#[tokio::test]
async fn a_row_policy_that_cannot_be_followed_is_refused_only_where_it_decides() {
    let stack = stack().await;
    let config = as_reader(&stack, &names());
    stack
        .sql
        .execute(
            "ALTER TABLE users ENABLE ROW LEVEL SECURITY;
             CREATE POLICY tenant ON users USING (name = current_setting('app.tenant'));
             CREATE POLICY of_another_role ON users TO app USING (NOT is_banned(id));
             CREATE POLICY of_writes ON users FOR UPDATE USING (at < now())",
        )
        .await;
    let proxy = config.start().await;
    assert_eq!(proxy.call("MGET name:1 name:2").await.texts(), ["ada", "(nil)"]);

    for (condition, reason) in [
        ("id NOT IN (SELECT id FROM banned)", "reads banned"),
        ("at < now()", "the time"),
        ("at < CURRENT_DATE", "the time"),
        ("NOT is_banned(id)", "is_banned()"),
    ] {
        let policy = format!(
            "DROP POLICY IF EXISTS odd ON users; CREATE POLICY odd ON users USING ({condition})"
        );
        stack.sql.execute(&policy).await;
        catch_up(&proxy).await;
        proxy.call("GET name:1").await.assert_error("cannot be followed");
        let refusal = config.expect_exit_2().await;
        refusal.assert_mentions("policy odd").assert_mentions(reason).assert_mentions("BYPASSRLS");
    }
    let aside = map("page:<id>", "users", "aside", "");
    assert_eq!(as_reader(&stack, &aside).run("check").await.code, Some(0));
    stack.sql.execute("CREATE POLICY everything ON users TO reader USING (true)").await;
    proxy.wait_until_trusted().await;
    warm(&stack, &proxy, "name:2", "bob").await;
}

#[tokio::test]
async fn row_security_with_no_policy_for_the_role_is_refused() {
    let stack = stack().await;
    stack
        .sql
        .execute(
            "ALTER TABLE users ENABLE ROW LEVEL SECURITY;
             CREATE POLICY of_another_role ON users TO app USING (true);
             CREATE POLICY narrows ON users AS RESTRICTIVE USING (id > 0)",
        )
        .await;
    let config = as_reader(&stack, &write_through("name:<id>", "users", "string = 'name'"));
    for verb in ["SELECT", "UPDATE", "DELETE"] {
        let checked = config.run("check").await;
        assert_eq!(checked.code, Some(2), "{}", checked.output());
        checked.assert_mentions("BYPASSRLS").assert_mentions(&format!("FOR {verb}"));
        config.expect_exit_2().await.assert_mentions("BYPASSRLS");
        stack.sql.execute(checked.stdout.lines().find(|line| line.ends_with(';')).unwrap()).await;
    }
    assert_eq!(config.start().await.call("GETSET name:1 eve").await, "ada");
}

#[tokio::test]
async fn losing_bypassrls_hides_the_rows_that_were_cached() {
    let stack = stack().await;
    let admin = stack.postgres.admin().await;
    admin
        .execute(
            "ALTER ROLE reader BYPASSRLS; ALTER TABLE users ENABLE ROW LEVEL SECURITY;
             CREATE POLICY first ON users USING (id = 1)",
        )
        .await;
    let proxy = as_reader(&stack, &names()).start().await;
    warm(&stack, &proxy, "name:2", "bob").await;
    admin.execute("ALTER ROLE reader NOBYPASSRLS").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("MGET name:1 name:2").await.texts(), ["ada", "(nil)"]);
}
