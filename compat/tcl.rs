//! Redis's own Tcl suite, run directly and then through the proxy.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::harness::{Port, Postgres, Process, Redis, Stack, USER_MAPS, USERS};

/// The suite selects this database, so the proxy's own keys lie among the suite's.
const DATABASE: u8 = 9;

/// The files that test data. In the others, a test that fails on an `aside` key leaves Redis paused
/// or out of memory, and the rest fail with it.
const DATA_UNITS: &str = "type/string type/incr type/list type/list-2 type/set type/zset type/hash \
                          type/stream type/stream-cgroups keyspace expire scan dump bitops bitfield \
                          scripting";
/// It waits for ever unless two connections' commands arrive in the order that it sent them.
const UNORDERED_TEST: &str = "BRPOPLPUSH with multiple blocked clients";

/// The names of the tests that pass. A name that recurs in the suite is numbered.
async fn passing_tests(port: u16, label: &str, options: &[String]) -> BTreeSet<String> {
    let source = std::env::var_os("TL_REDIS_SOURCE").expect("run this with `./dev compat`");
    let coordinator = Port::reserve();
    let mut command = Command::new("./runtest");
    command.current_dir(source).env("TERM", "dumb");
    command.args(["--host", "127.0.0.1", "--port", &port.to_string(), "--durable"]);
    command.args(["--baseport", &coordinator.number.to_string()]);
    command.args(["--tags", "-slow -needs:repl -needs:debug"]).args(options);
    let suite = Process::spawn(&mut command);
    while suite.exit_status().is_none() {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let log = suite.log();
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("tcl-{label}.log"));
    std::fs::write(&path, &log).unwrap();
    println!("log of the {label} run: {}", path.display());
    let (mut passed, mut seen) = (BTreeSet::new(), Vec::new());
    for line in log.lines() {
        let ok = line.strip_prefix("[ok]: ").and_then(|rest| rest.rsplit_once(" ("));
        let failed = line.strip_prefix("[err]: ").and_then(|rest| rest.rsplit_once(" in tests/"));
        let Some((name, _)) = ok.or(failed) else { continue };
        let repeats = seen.iter().filter(|earlier| **earlier == name).count();
        seen.push(name);
        if ok.is_some() {
            passed.insert(if repeats == 0 { name.into() } else { format!("{name} #{repeats}") });
        }
    }
    passed
}

async fn compare(label: &str, maps: &str, options: &[String], required_percent: usize) {
    let redis = Redis::start().await;
    let direct = passing_tests(redis.port(), &format!("{label}-direct"), options).await;
    assert!(direct.len() > 1000, "only {} tests pass on Redis itself", direct.len());

    let schema = format!("{USERS}; CREATE TABLE anything (name text PRIMARY KEY)");
    let stack = Stack::of(Postgres::start().await, Redis::start().await, &schema).await;
    let url = format!("{}/{DATABASE}", stack.redis.url());
    let proxy = stack.proxy_with_defaults(maps).set("redis.url", url).start().await;
    let proxied = passing_tests(proxy.port(), label, options).await;

    let lost: Vec<_> = direct.difference(&proxied).collect();
    let kept = direct.len() - lost.len();
    println!("{label}: {kept} of the {} tests that pass directly. The others:", direct.len());
    lost.iter().for_each(|name| println!("  {name}"));
    assert!(kept * 100 >= direct.len() * required_percent);
}

#[tokio::test]
async fn without_a_map() {
    compare("unmapped", "", &[], 99).await;
}

#[tokio::test]
async fn with_maps() {
    compare("mapped", USER_MAPS, &[], 99).await;
}

/// The suite flushes all the time, and stores are dropped for `fill_timeout` after a flush.
#[tokio::test]
async fn with_every_key_under_an_aside_map() {
    let map =
        "[[map]]\nkey = '<name...>'\ntable = 'anything'\nmode = 'aside'\nfill_timeout = '1ms'";
    let units = DATA_UNITS.split(' ').flat_map(|unit| ["--single".into(), format!("unit/{unit}")]);
    let options: Vec<_> = units.chain(["--skiptest".into(), UNORDERED_TEST.into()]).collect();
    compare("aside", map, &options, 95).await;
}
