//! The other tests prove nothing unless the harness does what it says.

use crate::harness::{Client, Direction, Redis, Relay, Stack, USERS, eventually};

#[tokio::test]
async fn the_relay_holds_requests_and_replies() {
    let redis = Redis::start().await;
    let relay = Relay::to(redis.address()).await;
    let (mut direct, mut relayed) = (redis.client().await, Client::connect(relay.address()).await);
    let increments = relay.count(Direction::ToServer, "INCR");

    let request = relay.hold(Direction::ToServer, "second");
    relayed.send_all(&["INCR first", "INCR second"]).await;
    request.reached().await;
    assert_eq!(relayed.read().await, 1);
    assert_eq!(direct.call("MGET first second").await.texts(), ["1", "(nil)"]);
    request.release();
    assert_eq!(relayed.read().await, 1);

    let reply = relay.hold_reply_to("third");
    relayed.send("INCR third").await;
    reply.reached().await;
    assert_eq!(direct.call("GET third").await, "1");
    reply.cut();
    relayed.assert_closed().await;
    assert_eq!(increments.get(), 3);
}

#[tokio::test]
async fn servers_come_back_with_what_they_had_stored() {
    let mut stack = Stack::start(USERS).await;
    stack.redis.client().await.pipeline(&["SET k saved", "SAVE", "SET k lost"]).await;
    stack.redis.restart().await;
    assert_eq!(stack.redis.client().await.call("GET k").await, "saved");

    let standby = stack.postgres.standby().await;
    stack.postgres.crash().await;
    standby.promote().await;
    stack.postgres.restart().await;
    for server in [&stack.postgres, &standby] {
        assert_eq!(
            server
                .sql()
                .await
                .value("UPDATE users SET visits = 1 WHERE id = 1 RETURNING name")
                .await,
            "ada"
        );
    }

    let (address, pid) = (standby.address(), standby.process().pid());
    standby.freeze();
    drop(standby);
    eventually(&format!("process {pid} to free its port"), async || {
        std::net::TcpListener::bind(address).is_ok()
    })
    .await;
}
