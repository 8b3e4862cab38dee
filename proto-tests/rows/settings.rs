//! SQL runs under the database's settings. Only the text form of values is fixed.

use super::{read_through, write_through};
use crate::harness::{Stack, eventually};
use crate::pair::{catch_up, warm};

const UNUSUAL_SETTINGS: &str = "
    ALTER DATABASE shop SET timezone = 'Asia/Tokyo';
    ALTER DATABASE shop SET datestyle = 'SQL, DMY';
    ALTER ROLE app SET intervalstyle = 'sql_standard';
    ALTER ROLE app SET extra_float_digits = -3;
    ALTER ROLE app SET bytea_output = 'escape';";

#[tokio::test]
async fn defaults_and_triggers_see_the_databases_settings() {
    let stack = Stack::start(&format!(
        "{UNUSUAL_SETTINGS}
         CREATE FUNCTION settings() RETURNS text LANGUAGE sql AS $$
             SELECT concat_ws(' ', timestamptz '2024-03-01 00:00Z', interval '1 day', pi(), bytea 'a') $$;
         CREATE TABLE things (id int PRIMARY KEY, at timestamptz, many float8[],
             created timestamp DEFAULT now(), by_default text DEFAULT settings());
         CREATE TABLE seen (settings text);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN INSERT INTO seen VALUES (settings()); RETURN NEW; END';
         CREATE TRIGGER early BEFORE INSERT OR UPDATE ON things FOR EACH ROW EXECUTE FUNCTION note();
         CREATE TRIGGER late AFTER INSERT OR UPDATE ON things FOR EACH ROW EXECUTE FUNCTION note();
         CREATE CONSTRAINT TRIGGER last AFTER INSERT OR UPDATE ON things
             INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()"
    ))
    .await;
    let sql = stack.postgres.sql().await;
    let expected = sql.value("SELECT settings()").await;
    let config = stack.proxy(&write_through("t:<id>", "things", "hash = ['at', 'many']"));
    for (id, pooler) in [(1, false), (2, true)] {
        let proxy = config.clone().set("postgres.pooler", pooler).start().await;
        assert_eq!(proxy.call(&format!("HSET t:{id} at 2024-03-01T12:00 many {{1.5}}")).await, 2);
        assert_eq!(proxy.call(&format!("HSET t:{id} at 2024-03-02T12:00")).await, 0);
    }
    let recent = "SELECT count(*) FROM things WHERE created > localtimestamp - interval '1 hour'";
    assert_eq!(sql.value(recent).await, "2");
    let seen = sql.rows("SELECT settings FROM seen UNION ALL SELECT by_default FROM things").await;
    assert_eq!(seen, vec![vec![Some(expected)]; 14]);
}

#[tokio::test]
async fn the_text_form_is_the_same_in_and_out_whatever_the_settings() {
    let stack = Stack::start(&format!(
        "{UNUSUAL_SETTINGS}
         CREATE TABLE things (day date PRIMARY KEY, at timestamptz, plain timestamp, span interval,
             ratio float8, times timestamptz[], blobs bytea[], price money)"
    ))
    .await;
    let fields = "['at', 'plain', 'span', 'ratio', 'times', 'blobs', 'price']";
    let maps = write_through("h:<day>", "things", &format!("hash = {fields}"))
        + &write_through("j:<day>", "things", "json = ['at', 'span', 'ratio']");
    let proxy = stack.proxy(&maps).start().await;
    let mut client = proxy.client().await;
    for (field, sent, read) in [
        ("at", "2024-03-01 12:00", "2024-03-01 12:00:00+00"),
        ("plain", "01/02/2024", "2024-01-02 00:00:00"),
        ("span", "-1 2:00", "-1 days +02:00:00"),
        ("ratio", "0.30000000000000004", "0.30000000000000004"),
        ("times", "{2024-03-01}", r#"{"2024-03-01 00:00:00+00"}"#),
        ("blobs", "{a}", r#"{"\\x61"}"#),
        ("price", "1.5", "$1.50"),
    ] {
        assert_eq!(client.call_args(&["HSET", "h:2024-01-02", field, sent]).await, 1);
        assert_eq!(client.call(&format!("HGET h:2024-01-02 {field}")).await, read);
        client.call("TL.EVICT h:2024-01-02").await.integer();
        assert_eq!(client.call(&format!("HGET h:2024-01-02 {field}")).await, read);
    }
    let json = r#"{"at":"2024-03-01T12:00:00+00:00","span":"-1 days +02:00:00","ratio":0.30000000000000004}"#;
    warm(&stack, &proxy, "j:2024-01-02", json).await;
    assert_eq!(client.call(r#"SET j:2024-01-02 {"at":"2024-05-01T01:00"}"#).await, "OK");
    assert_eq!(client.call("HGET h:2024-01-02 at").await, "2024-05-01 01:00:00+00");

    stack.sql.execute("DELETE FROM things WHERE day = '2024-01-02'").await;
    catch_up(&proxy).await;
    assert_eq!(client.call("EXISTS h:2024-01-02 j:2024-01-02").await, 0);
}

#[tokio::test]
async fn a_where_sees_the_databases_time_zone_also_after_it_changes() {
    let stack = Stack::start(
        "ALTER DATABASE shop SET timezone = 'Asia/Tokyo';
         CREATE TABLE events (id int PRIMARY KEY, at timestamptz);
         INSERT INTO events VALUES (1, '2024-02-29 20:00Z'), (2, '2024-03-01 20:00Z')",
    )
    .await;
    let map =
        read_through("e:<id>", "events", "string = 'at'; where = \"at::date = '2024-03-01'\"");
    let proxy = stack.proxy(&map).start().await;
    assert_eq!(proxy.call("MGET e:1 e:2").await.texts(), ["2024-02-29 20:00:00+00", "(nil)"]);

    stack.sql.execute("ALTER DATABASE shop SET timezone = 'UTC'").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("MGET e:1 e:2").await.texts(), ["(nil)", "2024-03-01 20:00:00+00"]);
}

#[tokio::test]
async fn an_expiry_without_a_zone_means_what_it_does_in_sql() {
    let stack = Stack::start(
        "ALTER DATABASE shop SET timezone = 'Asia/Tokyo';
         CREATE TABLE sessions (id int PRIMARY KEY, v text, ends timestamp)",
    )
    .await;
    let sql = stack.postgres.sql().await;
    sql.execute("INSERT INTO sessions VALUES (1, 'over', now() - interval '1 hour')").await;
    let map = write_through("s:<id>", "sessions", "string = 'v'; expires_at_column = 'ends'");
    let proxy = stack.proxy(&map).start().await;
    proxy.call("GET s:1").await.assert_nil();
    assert_eq!(proxy.call("SET s:2 live EX 3600").await, "OK");
    let hours = "SELECT round(extract(epoch FROM ends - now()) / 3600) FROM sessions WHERE id = 2";
    assert_eq!(sql.value(hours).await, "1");
    stack.proxy(&map).run("check").await.assert_mentions("Asia/Tokyo");
}

#[tokio::test]
async fn a_url_that_leads_to_a_standby_gives_errors_and_not_its_old_rows() {
    let stack = Stack::start(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'old')",
    )
    .await;
    let config = stack.proxy(&read_through("t:<id>", "t", "string = 'v'"));
    config.start().await.terminate().await;
    let standby = stack.postgres.standby().await;
    let admin = standby.admin().await;
    admin.execute("SELECT pg_wal_replay_pause()").await;
    admin.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused").await;
    stack.sql.execute("UPDATE t SET v = 'new'").await;

    let proxy = config.set("postgres.url", standby.url()).start_untrusted().await;
    assert!(proxy.call("GET t:1").await.is_error());
    proxy.wait_for_log("leads to a standby").await;
    admin.execute("SELECT pg_wal_replay_resume()").await;
    admin.wait_for("SELECT v FROM t", "new").await;
    standby.promote().await;
    eventually("a read", async || proxy.call("GET t:1").await == "new").await;
}
