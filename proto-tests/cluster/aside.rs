//! `aside` maps, whose ledger is split among the shards.

use super::{Site, id, patient};
use crate::harness::{Proxy, eventually, slot_of};
use crate::pair::catch_up;

const MAP: &str =
    "[[map]]\nkey = 'name:<id>'\ntable = 'users'\nmode = 'aside'\nfill_timeout = '10min'";

async fn start(site: &Site) -> Proxy {
    patient(MAP, &site.cluster).set("postgres.url", site.postgres.url()).start().await
}

#[tokio::test]
async fn commands_that_read_and_write_span_shards() {
    let site = Site::start().await;
    let (proxy, [a, b, c]) = (start(&site).await, site.names());
    let mut client = proxy.client().await;
    client.call(&format!("MGET {c} {a} {b}")).await;
    site.sql.execute(&format!("UPDATE users SET name = 'new' WHERE id = {}", id(&b))).await;
    catch_up(&proxy).await;
    assert_eq!(client.call(&format!("MSET {c} 3 {a} 1 {b} old")).await, "OK");
    let read = client.call(&format!("MGET {c} {b} {a}")).await;
    read.assert_raw("*3\r\n$1\r\n3\r\n$-1\r\n$1\r\n1\r\n");

    let increments = ["MULTI", &format!("INCR {c}"), &format!("INCR {a}"), "EXEC"];
    client.pipeline(&increments).await[3].assert_raw("*2\r\n:4\r\n:2\r\n");
    assert_eq!(client.call("DBSIZE").await, 2);
}

#[tokio::test]
async fn a_miss_is_not_forgotten_when_its_slot_moves() {
    let mut site = Site::start().await;
    let (proxy, [key, ..]) = (start(&site).await, site.names());
    proxy.call(&format!("GET {key}")).await.assert_nil();
    site.sql.execute("UPDATE users SET name = 'new'").await;
    catch_up(&proxy).await;
    let epoch = proxy.info("epoch").await;
    site.cluster.move_slot(slot_of(&key)).await;
    for _ in 0..2 {
        assert_eq!(proxy.call(&format!("SET {key} old")).await, "OK");
        site.cluster.client_for(&key).await.call(&format!("GET {key}")).await.assert_nil();
        eventually("a new epoch", async || proxy.info("epoch").await != epoch).await;
        proxy.wait_until_trusted().await;
    }
}
