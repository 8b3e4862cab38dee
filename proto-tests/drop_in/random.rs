//! Random commands, pipelines and transactions get the same replies from mapped keys as from a
//! plain Redis, whatever is evicted between them. `TL_SEED` explores other sequences.

use fastrand::Rng;

use super::start;
use crate::harness::{Client, Redis, Reply};

const ROUNDS: usize = 700;

const SCHEMA: &str = "
    CREATE TABLE strings (id int PRIMARY KEY, value bytea, expires timestamptz);
    CREATE TABLE hashes (id int PRIMARY KEY, a text, b text, c bytea, expires timestamptz);
";

const MAPS: &str = r#"
[[map]]
key = "s:<id>"
table = "strings"
mode = "write-through"
string = "value"
on_del = "delete-row"
expires_at_column = "expires"

[[map]]
key = "h:<id>"
table = "hashes"
mode = "write-through"
hash = ["a", "b", "c"]
on_del = "delete-row"
expires_at_column = "expires"
"#;

/// Each `$word` is replaced by one of its choices. Deadlines are absolute, so that no reply depends
/// on the clock.
const WORDS: &[(&str, &str)] = &[
    ("$s", "s:1|s:2|s:3"),
    ("$h", "h:1|h:2"),
    ("$row", "$s|$h"),
    ("$any", "$s|$h|plain"),
    ("$field", "a|b|c"),
    ("$integer", "0|1|2|-1|-3|7|$value"),
    ("$value", "x|ohmytext|mynewtext|é|5|-5|007|0.1|1000.1|2.5e3|9223372036854775807"),
    ("$offset", "0|1|12|-1|x"),
    ("$seconds", "4000000000|4000000001|4100000000|1|0|-1|x"),
    ("$ms", "4000000000000|4000000000499|4000000000500|1"),
    ("$life", "|||EXAT $seconds|PXAT $ms|KEEPTTL|PERSIST|EX 0|PX"),
    ("$extend", "|PERSIST|PXAT $ms|KEEPTTL"),
    ("$when", "|||NX|XX|GT|LT"),
    ("$if", "|||NX|XX|GET|nx get|XX GET|NX XX"),
];

const COMMANDS: &str = "
    GET $any; GET $s; MGET $any $any $any; STRLEN $row; GETRANGE $row $integer $integer
    SUBSTR $s $integer $integer; LCS $s $row; LCS $s $s LEN; EXISTS $any $any; TOUCH $row
    LCS $s $s IDX MINMATCHLEN $integer WITHMATCHLEN; TYPE $any
    SET $s $value $if $life; SET $s $value $if $life; SET $s $value; SETNX $s $value
    SETEX $s 0 $value; GETSET $s $value; GETDEL $row; GETEX $row $extend; APPEND $s $value
    SETRANGE $s $offset $value; INCR $s; DECR $s; INCRBY $s $integer; DECRBY $s $integer
    INCRBYFLOAT $s $value; MSET $s $value $s $value; MSETNX $s $value $s $value
    HGET $row $field; HMGET $row $field nosuch $field; HGETALL $row; HKEYS $h; HVALS $h; HLEN $row
    HEXISTS $h $field; HSTRLEN $h $field; HSCAN $h 0 MATCH [ab]; HRANDFIELD $h 9
    HSET $h $field $value; HSET $h $field $value $field $value; HMSET $h $field $value
    HSETNX $h $field $value; HINCRBY $h $field $integer; HINCRBYFLOAT $h $field $value
    HDEL $row $field $field; DEL $row $row; UNLINK $row; PERSIST $row; EXPIRE $row -1 $when
    EXPIREAT $row $seconds $when $when; PEXPIREAT $row $ms $when; EXPIRETIME $row; PEXPIRETIME $row
    HSET $h a 1 b; MSET $s 1 $s; GET $s extra; PING
";

/// Used when the plain Redis has the command on the left.
const NEWER_COMMANDS: &[(&str, &str)] = &[
    ("hgetdel", "HGETDEL $h FIELDS 2 $field $field"),
    ("delex", "DELEX $row IFEQ $value; DELEX $s IFNE $value; SET $s $value IFNE $value"),
    ("delex", "SET $s $value IFEQ $value $life; SET $s $value IFEQ $value GET"),
    ("delifeq", "DELIFEQ $row $value; SET $s $value IFEQ $value"),
];

fn expand(template: &str, rng: &mut Rng) -> String {
    let word = |word: &str| match WORDS.iter().find(|(name, _)| *name == word) {
        Some((_, choices)) => {
            expand(rng.choice(choices.split('|').collect::<Vec<_>>()).unwrap(), rng)
        }
        None => word.to_owned(),
    };
    template.split_whitespace().map(word).collect::<Vec<_>>().join(" ")
}

async fn templates(plain: &mut Client) -> Vec<&'static str> {
    let mut lists = vec![COMMANDS];
    for (name, list) in NEWER_COMMANDS {
        if !plain.call(&format!("COMMAND INFO {name}")).await.items[0].is_nil() {
            lists.push(list);
        }
    }
    let templates = lists.into_iter().flat_map(|list| list.split([';', '\n']));
    templates.filter(|template| !template.trim().is_empty()).collect()
}

/// Redis promises no order for a hash's fields; everything else must match byte for byte.
fn comparable(command: &str, reply: &Reply) -> String {
    let sorted = |reply: &Reply, width| {
        let mut entries: Vec<_> = reply.items.chunks(width).map(|e| format!("{e:?}")).collect();
        entries.sort();
        format!("{} {entries:?}", char::from(reply.kind()))
    };
    match command.split(' ').next() {
        _ if reply.items.is_empty() => format!("{reply:?}"),
        Some("HGETALL") => sorted(reply, 2),
        Some("HKEYS" | "HVALS" | "HRANDFIELD") => sorted(reply, 1),
        Some("HSCAN") => format!("{:?} {}", reply.items[0], sorted(&reply.items[1], 2)),
        _ => format!("{reply:?}"),
    }
}

async fn play(client: &mut Client, batch: &[String]) -> Vec<String> {
    let replies = client.pipeline(batch).await;
    let describe = |(command, reply): (&String, &Reply)| match command.as_str() {
        "EXEC" if !reply.items.is_empty() => {
            let slots = batch[1..].iter().zip(&reply.items);
            slots.map(|(command, reply)| comparable(command, reply)).collect()
        }
        _ => comparable(command, reply),
    };
    batch.iter().zip(&replies).map(describe).collect()
}

async fn agree(hello: &str, seed: u64) {
    let seed = seed + std::env::var("TL_SEED").map_or(0, |seed| seed.parse().unwrap());
    let (stack, proxy, mut mapped) = start(SCHEMA, MAPS).await;
    let reference = Redis::start().await;
    let (mut plain, mut backend) = (reference.client().await, stack.redis.client().await);
    for client in [&mut mapped, &mut plain] {
        client.pipeline(&[hello, "SET plain text"]).await;
    }
    let templates = templates(&mut plain).await;
    let (mut rng, mut history) = (Rng::with_seed(seed), Vec::new());
    for _ in 0..ROUNDS {
        let length = if rng.bool() { 1 } else { rng.usize(2..10) };
        let mut batch: Vec<_> =
            (0..length).map(|_| expand(rng.choice(&templates).unwrap(), &mut rng)).collect();
        if rng.u8(..4) == 0 {
            batch.insert(0, "MULTI".into());
            batch.push(expand(if rng.u8(..8) == 0 { "DISCARD" } else { "EXEC" }, &mut rng));
        }
        history.push(batch.join("; "));
        let (actual, expected) = (play(&mut mapped, &batch).await, play(&mut plain, &batch).await);
        let recent = history[history.len().saturating_sub(12)..].join("\n");
        assert_eq!(actual, expected, "seed {seed}, after:\n{recent}");
        match rng.u8(..6) {
            0 => assert!(!proxy.call(&expand("TL.EVICT $row $row", &mut rng)).await.is_error()),
            1 => drop(backend.call(&expand("DEL $row $row", &mut rng)).await),
            _ => {}
        }
    }
}

#[tokio::test]
async fn in_resp2() {
    agree("HELLO 2", 2).await;
}

#[tokio::test]
async fn in_resp3() {
    agree("HELLO 3", 3).await;
}
