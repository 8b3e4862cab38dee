//! What running it in production needs: transports, signals, failovers, metrics and the tools.

mod audit;
mod certificates;
mod check;
mod failover;
mod init;
mod metrics;
mod panics;
mod pgbouncer;
mod signals;
mod start_up;
mod tls;

use crate::harness::{Proxy, Sql};

/// Shows every connection at work: a load, a write, and a change that only the stream can bring.
async fn assert_caches_and_follows(proxy: &Proxy, sql: &Sql) {
    let mut client = proxy.client().await;
    assert_eq!(client.call("SET name:2 written").await, "OK");
    assert_eq!(sql.value("SELECT name FROM users WHERE id = 2").await, "written");
    client.call("GET name:2").await;
    let hits = async || proxy.counter(1, "local_hits").await + proxy.counter(1, "redis_hits").await;
    let hits_before = hits().await;
    assert_eq!(client.call("GET name:2").await, "written");
    assert_eq!(hits().await, hits_before + 1);
    sql.execute("UPDATE users SET name = 'followed' WHERE id = 2").await;
    assert_eq!(client.call("TL.WAIT").await, "OK");
    assert_eq!(client.call("GET name:2").await, "followed");
}
