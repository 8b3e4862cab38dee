//! Figures with no contestant: memory, how soon an SQL write shows, and a purge.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::harness::{Client, Process, Proxy, Scratch, eventually, postgres_program, within};
use crate::lab::{Lab, STRING_SHAPE, map};
use crate::load::{Batch, Load};
use crate::report::Figure;
use crate::sample::{Processes, Sample, quantile, resident_kib};

const PREFIX: &str = "item:";

#[derive(Clone, Copy)]
pub enum Gauge {
    Memory,
    FollowIdle,
    FollowBusy,
    Purge,
}

pub const GAUGES: [(&str, &str, Gauge); 4] = [
    ("memory", "Resident memory", Gauge::Memory),
    ("follow-idle", "From an SQL commit to its value being read", Gauge::FollowIdle),
    ("follow-pgbench", "The same beside pgbench on the mapped table", Gauge::FollowBusy),
    ("purge", "A purge of a million keys", Gauge::Purge),
];

impl Gauge {
    pub async fn run(self, lab: &Lab) -> Vec<Figure> {
        match self {
            Self::Memory => memory(lab).await,
            Self::FollowIdle => follow(lab, false).await,
            Self::FollowBusy => follow(lab, true).await,
            Self::Purge => purge(lab).await,
        }
    }
}

async fn read_rows(proxy: &Proxy, rows: u64) {
    let mut client = proxy.client().await;
    for ids in (0..rows).collect::<Vec<_>>().chunks(500) {
        let reads: Vec<_> = ids.iter().map(|id| format!("GET {PREFIX}{id}")).collect();
        client.pipeline(&reads).await.iter().for_each(|reply| drop(reply.text()));
    }
}

async fn memory(lab: &Lab) -> Vec<Figure> {
    const VALUE_BYTES: usize = 1000;
    const DEFAULT_LOCAL_CACHE_MIB: u64 = 64;
    let rows = lab.scaled(4 * (DEFAULT_LOCAL_CACHE_MIB << 20) / VALUE_BYTES as u64);
    lab.create_items(rows, VALUE_BYTES).await;
    let maps = map(PREFIX, STRING_SHAPE);

    let deployment = lab.deploy(&maps, &[]).await;
    let resident = || resident_kib(deployment.proxy.process.pid());
    read_rows(&deployment.proxy, 1).await;
    let idle = resident();
    let mut clients = Vec::new();
    for _ in 0..lab.scaled(5000) {
        let mut client = deployment.proxy.client().await;
        client.call(&format!("GET {PREFIX}0")).await;
        clients.push(client);
    }
    let each = (resident() - idle) / clients.len() as f64;
    drop((clients, deployment));

    let deployment = lab.deploy(&maps, &[]).await;
    for _ in 0..2 {
        read_rows(&deployment.proxy, rows).await;
    }
    let growth = (resident_kib(deployment.proxy.process.pid()) - idle) / 1024.0;
    let filled =
        format!("Growth after reading {} MB of rows", rows * VALUE_BYTES as u64 / 1_000_000);
    vec![
        Figure::new("Memory, idle", idle / 1024.0, "MiB"),
        Figure::new("Memory for each idle connection", each, "KiB"),
        Figure::new(&filled, growth, "MiB"),
    ]
}

async fn follow(lab: &Lab, beside_pgbench: bool) -> Vec<Figure> {
    const ROWS: u64 = 100_000;
    lab.create_items(ROWS, 100).await;
    let deployment = lab.deploy(&map(PREFIX, STRING_SHAPE), &[]).await;
    let (sql, mut client) = (lab.postgres.sql().await, deployment.proxy.client().await);
    let scratch = Scratch::new();
    let pgbench = beside_pgbench.then(|| {
        let script = format!(
            "\\set id random(1, {ROWS} - 1)\nUPDATE items SET value = md5(value) WHERE id = :id;"
        );
        let mut command = postgres_program("pgbench");
        command.args(["--no-vacuum", "--protocol=prepared", "--client=8", "--time=600", "--file"]);
        Process::spawn(command.arg(scratch.write("update.sql", script)).arg(lab.postgres.url()))
    });

    let read = format!("GET {PREFIX}0");
    let mut delays = Vec::new();
    let until = Instant::now() + lab.options.turn() * 2 * lab.options.rounds() as u32;
    while Instant::now() < until {
        let value = delays.len().to_string();
        // The pause lets the old value settle in every cache.
        client.call(&read).await;
        tokio::time::sleep(Duration::from_millis(5)).await;
        client.call(&read).await;
        sql.execute(&format!("UPDATE items SET value = '{value}' WHERE id = 0")).await;
        let committed = Instant::now();
        within("the new value", async { while client.call(&read).await.text() != value {} }).await;
        delays.push(committed.elapsed().as_secs_f64() * 1e3);
    }
    pgbench.inspect(Process::assert_running);

    let label = if beside_pgbench { "beside pgbench" } else { "idle" };
    let title = |what| format!("SQL commit to read, {label}, {what}");
    // A proxy that lags too far reads Postgres, and would look quick here.
    let bypasses = deployment.proxy.counter(0, "bypasses").await as f64;
    vec![
        Figure::new(&title("p50"), quantile(&mut delays, 0.5), "ms"),
        Figure::new(&title("p99"), quantile(&mut delays, 0.99), "ms"),
        Figure::new(&title("cache bypassed"), bypasses, "reads"),
    ]
}

async fn purge(lab: &Lab) -> Vec<Figure> {
    const OWN_KEYS_AT_MOST: i64 = 20;
    let rows = lab.scaled(1_000_000);
    lab.create_items(rows, 10).await;
    let deployment = lab.deploy(&map(PREFIX, STRING_SHAPE), &[]).await;
    let (proxy, mut redis) = (&deployment.proxy, deployment.redis.client().await);
    read_rows(proxy, rows).await;
    let keys = async |redis: &mut Client| redis.call("DBSIZE").await.integer();
    let cached = keys(&mut redis).await;
    proxy.call("SET plain:0 value").await;
    let requests = |batch: &mut Batch| {
        batch.keyed("GET", "plain:", 0, &[]);
        true
    };
    let load =
        Load { connections: 1, pipeline: 1, requests: Arc::new(requests), expects_nil: false };

    lab.postgres.sql().await.execute("TRUNCATE items").await;
    let started = Instant::now();
    let mut unmapped: Vec<Sample> = Vec::new();
    eventually("the purge", async || {
        let slice = Duration::from_millis(200);
        unmapped.push(load.run(proxy.address(), slice, Processes::default()).await);
        keys(&mut redis).await <= OWN_KEYS_AT_MOST && proxy.info("trusted").await == "yes"
    })
    .await;
    let slowest = unmapped.iter().map(|sample| sample.slowest).fold(0.0, f64::max) / 1e3;
    let errors = unmapped.iter().map(|sample| sample.errors).sum::<usize>() as f64;
    let title = format!("Purge of {} thousand keys", cached / 1000);
    vec![
        Figure::new(&title, started.elapsed().as_secs_f64(), "s"),
        Figure::new("Slowest unmapped GET during the purge", slowest, "ms"),
        Figure::new("Failed unmapped GETs during the purge", errors, "errors"),
    ]
}
