//! Tables as real applications have them.

use super::{converse, start};

/// A column's name, type, value in SQL, and text form.
type Column = (&'static str, &'static str, &'static str, &'static [u8]);

const COLUMNS: &[Column] = &[
    ("mood", "mood", "'sad'", b"sad"),
    ("age", "age", "7", b"7"),
    ("tags", "text[]", "ARRAY['a b', NULL]", br#"{"a b",NULL}"#),
    ("doc", "jsonb", r#"'{"a":[1.50]}'"#, br#"{"a": [1.50]}"#),
    ("plain_doc", "json", r#"'{"a" :1}'"#, br#"{"a" :1}"#),
    ("blob", "bytea", r"'\x00ff0d0a'", b"\x00\xff\r\n"),
    ("price", "numeric(30,10)", "12345678901234567890.1", b"12345678901234567890.1000000000"),
    ("ratio", "float8", "0.1::float8 + 0.2", b"0.30000000000000004"),
    ("at", "timestamptz", "'2020-02-03 04:05:06.5+01'", b"2020-02-03 03:05:06.5+00"),
    ("day", "date", "'2020-02-03'", b"2020-02-03"),
    ("span", "interval", "'26 hours'", b"26:00:00"),
    ("flag", "boolean", "true", b"t"),
    ("code", "char(4)", "'ab'", b"ab  "),
    ("bits", "bit(3)", "B'101'", b"101"),
    ("host", "inet", "'192.0.2.1'", b"192.0.2.1"),
    ("range", "int4range", "'[1,3]'", b"[1,4)"),
    ("spot", "point", "'(1,2)'", b"(1,2)"),
    ("pair", "pair", "ROW(NULL, NULL)", b"(,)"),
    ("empty", "varchar(3)", "''", b""),
];

fn map(key: &str, table: &str, value: &str) -> String {
    format!(
        "[[map]]\nkey = '{key}'\ntable = '{table}'\nmode = 'write-through'\n\
        on_del = 'delete-row'\n{value}\n"
    )
}

#[tokio::test]
async fn every_type_has_its_text_form_and_can_be_written_back() {
    let list =
        |part: fn(&Column) -> String| COLUMNS.iter().map(part).collect::<Vec<_>>().join(", ");
    let schema = format!(
        "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE pair AS (a int, b int);
        CREATE DOMAIN age AS int CHECK (VALUE >= 0);
        CREATE TABLE things (id int PRIMARY KEY, {}); INSERT INTO things VALUES (1, {});
        ALTER ROLE app SET timezone = 'Asia/Tokyo'; ALTER ROLE app SET datestyle = 'German';
        ALTER ROLE app SET extra_float_digits = -3; ALTER ROLE app SET bytea_output = 'escape';
        ALTER ROLE app SET intervalstyle = 'iso_8601'",
        list(|(name, kind, ..)| format!("{name} {kind}")),
        list(|(_, _, value, _)| (*value).into()),
    );
    let names = list(|(name, ..)| format!("'{name}'"));
    let maps = map("hash:<id>", "things", &format!("hash = [{names}]"))
        + &map("json:<id>", "things", &format!("json = [{names}]"));
    let (stack, _proxy, mut client) = start(&schema, &maps).await;
    let fields: Vec<&[u8]> = COLUMNS.iter().flat_map(|c| [c.0.as_bytes(), c.3]).collect();
    let json = client.call("GET json:1").await.text();
    let typed: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!((&typed["age"], &typed["flag"]), (&7.into(), &true.into()));

    for id in [1, 2] {
        let key = format!("hash:{id}");
        let written = client.call_args(&[&[b"HSET", key.as_bytes()], &fields[..]].concat()).await;
        assert!(!written.is_error(), "{written:?}");
    }
    for key in ["json:1", "json:3"] {
        assert_eq!(client.call_args(&["SET", key, &json]).await, "OK");
    }
    for id in [1, 2, 3, 1, 2, 3] {
        let hash = client.call(&format!("HGETALL hash:{id}")).await;
        let read = hash.items.iter().map(|item| item.payload.as_ref().unwrap().escape_ascii());
        let expected = fields.iter().map(|field| field.escape_ascii().to_string());
        assert_eq!(read.map(|t| t.to_string()).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
        client.call(&format!("TL.EVICT hash:{id}")).await;
    }
    let distinct = "SELECT count(DISTINCT to_jsonb(things) - 'id') FROM things";
    assert_eq!(stack.sql.value(distinct).await, "1");
    for bad in ["mood angry", "age -1", "doc {", "empty long", "bits 1"] {
        client.call(&format!("HSET hash:1 {bad}")).await.assert_error("ERR");
    }
}

#[tokio::test]
async fn identities_generated_columns_defaults_and_constraints() {
    let schema = "CREATE TABLE lines (
        id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        amount int NOT NULL CHECK (amount > 0),
        unit int NOT NULL DEFAULT 5,
        total int GENERATED ALWAYS AS (amount * unit) STORED);
        INSERT INTO lines (amount) VALUES (2)";
    let columns = "['id', 'amount', 'unit', 'total']";
    let maps = map("line:<id>", "lines", &format!("hash = {columns}"))
        + &map("json:<id>", "lines", &format!("json = {columns}"));
    let (_stack, _proxy, mut client) = start(schema, &maps).await;
    let script = r#"
        HSET line:1 id 1 amount 2 unit 5 total 10 => :0
        SET json:1 {"id":1,"amount":2,"unit":5,"total":10} => +OK
        HINCRBY line:1 amount 1 => :3
        HGET line:1 total => $2 15
        HSET line:7 amount 4 => :1
        HMGET line:7 id unit total => *3 $1 7 $1 5 $2 20
        HSET line:1 id 2 => -ERR ...
        HSET line:1 amount 0 => -ERR ...
        HDEL line:1 amount => -ERR ...
        HSET line:8 unit 1 => -ERR ...
        SET json:1 {"amount":1,"nosuch":1} => -ERR ...
        SET json:1 [1] => -ERR ...
        MULTI => +OK
        HSET line:1 amount 4 => +QUEUED
        HGET line:1 total => +QUEUED
        EXEC => *2 :0 $2 20
        EXISTS line:1 line:2 line:8 => :1"#;
    converse(&mut client, script).await;
}

#[tokio::test]
async fn names_are_literal_and_keys_are_normalised() {
    let schema = r#"
        CREATE SCHEMA "My Shop";
        CREATE TABLE "My Shop"."Order" (
            "Tenant" uuid, "select" int, "Note ""x""" text, other text, PRIMARY KEY ("Tenant", "select"));
        CREATE TABLE pages (path text PRIMARY KEY, body text)"#;
    let maps =
        map("o:<Tenant>:<select>", "My Shop.Order", r#"json = { n = 'Note "x"', o = 'other' }"#)
            + &map("page:<path...>", "pages", "string = 'body'");
    let (stack, _proxy, mut client) = start(schema, &maps).await;
    let tenant = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    for (key, json) in [(7, r#"{"n":"a","o":"b"}"#), (7, r#"{"n":"c"}"#)] {
        assert_eq!(client.call(&format!("SET o:{tenant}:{key} {json}")).await, "OK");
    }
    let json = client.call(&format!("GET o:{}:+007", tenant.to_uppercase())).await.text();
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json, serde_json::json!({"n": "c", "o": null}));

    let path = r#"a:b'"\{},NULL"#;
    assert_eq!(client.call(&format!("SET page:{path} {path}")).await, "OK");
    assert_eq!(stack.sql.value("SELECT path FROM pages WHERE path = body").await, path);
    client.call(&format!("TL.EVICT page:{path}")).await;
    assert_eq!(client.call(&format!("GET page:{path}")).await, path);
    for not_text in [&b"\xff"[..], b"a\0b"] {
        client.call_args(&[b"SET", &b"page:x"[..], not_text]).await.assert_error("ERR");
    }
}
