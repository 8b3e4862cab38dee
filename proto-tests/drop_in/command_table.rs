//! The proxy finds keys and applies ACL rules as the backend itself does.

use bytes::Bytes;
use throughline::mapping::ops::Op;
use throughline::redis::acl::Acl;
use throughline::redis::commands::CommandTable;
use throughline::resp::{Command, Frame};

use crate::harness::{Client, Redis};

const COMMANDS: &str = "
    GET a1; get b1; STRLEN w1; SET w1 v; SET w1 v GET; SET a1 v; MSET w1 1 b1 2; MGET a1 z; DEL w1
    GETDEL w1; INCR b1; HGETALL a1; EXISTS a1 w1; RENAME b1 w1; BLPOP b1 b2 0; COPY a1 w1
    EVAL script 2 b1 b2 z; EVAL_RO script 1 a1; ZUNIONSTORE w1 2 a1 a2 WEIGHTS 1 2; LCS a1 z
    XREAD COUNT 1 STREAMS a1 a2 0 0; XREADGROUP GROUP g c STREAMS b1 >; LMPOP 2 b1 b2 LEFT
    SORT a1 LIMIT 0 1 STORE w1; SORT a1 STORE z; GEORADIUS a1 0 0 1 m STORE w1; OBJECT ENCODING a1
    MIGRATE host 1 b1 0 1; SELECT 0; SELECT 1; CLIENT ID; CLIENT LIST; PING; SET z) v; EXPIRE w1 1
";

const RULES: [&str; 8] = [
    "+@all ~*",
    "+@read ~*",
    "+@all -@dangerous -get %R~a* %W~w* ~b?",
    "+@all -@write +set %R~*",
    "+@string +@keyspace -@slow ~[ab]* %W~w*",
    "+select|0 +client|id +get ~a* (+set +mget ~z*) (+@write %W~w*)",
    "+client -client|list +@scripting ~b* %R~a*",
    "+@all",
];

fn commands() -> impl Iterator<Item = (&'static str, Command)> {
    let lines = COMMANDS.split([';', '\n']).map(str::trim).filter(|line| !line.is_empty());
    lines.map(|line| (line, Command::new(&line.split(' ').collect::<Vec<_>>())))
}

async fn frame(client: &mut Client, command: &str) -> Frame {
    Frame::parse(&client.call(command).await.raw.into()).unwrap()
}

#[tokio::test]
async fn keys_are_where_redis_finds_them() {
    let redis = Redis::start().await;
    let mut client = redis.client().await;
    let table = CommandTable::parse(&frame(&mut client, "COMMAND").await);
    for (line, command) in commands() {
        let (args, mut keys) = (command.args(), Vec::new());
        let info = table.find(args).unwrap();
        info.keys(args, |at, _| keys.push(String::from_utf8_lossy(&args[at]).into_owned()));
        let reply = client.call(&format!("COMMAND GETKEYS {line}")).await;
        assert_eq!(keys, if reply.is_error() { Vec::new() } else { reply.texts() }, "{line}");

        let words: Vec<_> = args.iter().collect();
        for len in 1..words.len() {
            info.keys(Command::new(&words[..len]).args(), |at, _| assert!(at < len, "{line}"));
        }
    }
    for op in Op::all() {
        let info = table.find(Command::new(&[op.name]).args()).unwrap();
        assert!((0..8).all(|argc| info.arity_fits(argc) == op.arity_fits(argc)), "{}", op.name);
    }
}

#[tokio::test]
async fn acl_rules_allow_what_redis_allows() {
    let redis = Redis::start().await;
    let mut client = redis.client().await;
    let table = CommandTable::parse(&frame(&mut client, "COMMAND").await);
    for rules in RULES {
        assert_eq!(client.call(&format!("ACL SETUSER u reset on >pw {rules}")).await, "OK");
        let list = frame(&mut client, "ACL LIST").await;
        let lines: Vec<Bytes> = list.items().iter().filter_map(Frame::bytes).cloned().collect();
        let acl = Acl::parse(&lines, &table, 0);
        let user = acl.user(b"u").unwrap();
        assert!(user.accepts(b"pw") && !user.accepts(b"other") && !user.needs_no_password());
        for (line, command) in commands() {
            let allowed = user.check(table.find(command.args()).unwrap(), command.args()).is_ok();
            let verdict = client.call(&format!("ACL DRYRUN u {line}")).await;
            assert_eq!(allowed, verdict == "OK", "{rules}: {line}: {verdict:?}");
        }
    }
    let get = Command::new(&["GET", "k"]);
    for (rule, allowed) in [("db=0,3", true), ("db=3", false), ("weekdays-only", false)] {
        let acl = Acl::parse(&[format!("user u on nopass ~* {rule} +@all").into()], &table, 0);
        let verdict = acl.user(b"u").unwrap().check(table.find(get.args()).unwrap(), get.args());
        assert_eq!(verdict.is_ok(), allowed, "{rule}");
    }
}
