//! The proxy's own keys and channel are out of sight and out of reach.

use super::{converse, start_with_users};

#[tokio::test]
async fn its_keys_are_not_listed_or_counted() {
    let (stack, _proxy, mut client) = start_with_users().await;
    client.call("GET name:404").await.assert_nil();
    assert_ne!(stack.redis.client().await.call("DBSIZE").await, 0);
    let script = "
        KEYS * => *0
        SCAN 0 COUNT 1000 => *2 $1 0 *0
        DBSIZE => :0
        RANDOMKEY => $-1
        SET plain x => +OK
        MULTI => +OK
        KEYS * => +QUEUED
        DBSIZE => +QUEUED
        RANDOMKEY => +QUEUED
        EXEC => *3 *1 $5 plain :1 $5 plain";
    converse(&mut client, script).await;
    converse(&mut client, &"RANDOMKEY => $5 plain\n".repeat(30)).await;
}

#[tokio::test]
async fn its_keys_and_channel_cannot_be_written() {
    let (stack, proxy, mut client) = start_with_users().await;
    let channel = stack.redis.client().await.call("PUBSUB CHANNELS").await.texts().remove(0);
    client.call("SET plain x").await;
    for command in [
        "DEL throughline:trust",
        "HSET throughline:trust epoch x",
        "RENAME plain throughline:guards",
        "EVAL return(1) 1 throughline:trust",
        &format!("PUBLISH {channel} x"),
    ] {
        assert!(client.call(command).await.is_error(), "{command}");
        assert!(client.pipeline(&["MULTI", command, "EXEC"]).await[2].is_error(), "{command}");
    }
    converse(&mut client, "PUBSUB CHANNELS => *0 \n PUBSUB NUMPAT => :0").await;
    assert_eq!(client.call(&format!("PUBSUB NUMSUB {channel}")).await.items[1], 0);
    assert_eq!(proxy.info("trusted").await, "yes");
}

#[tokio::test]
async fn subscribers_and_trackers_hear_nothing_of_them() {
    let (_stack, proxy, mut client) = start_with_users().await;
    client.call("CONFIG SET notify-keyspace-events KEA").await;
    let (mut subscriber, mut tracker) = (proxy.client().await, proxy.client().await);
    subscriber.call("PSUBSCRIBE *").await;
    tracker.pipeline(&["HELLO 3", "CLIENT TRACKING ON BCAST"]).await;
    client.pipeline(&["GET name:404", "SET name:1 b", "TL.WAIT", "SET last x"]).await;
    for listener in [&mut subscriber, &mut tracker] {
        let mut heard = String::new();
        while !heard.contains("last") {
            heard += &format!("{:?}", listener.read().await);
        }
        assert!(heard.contains("name:1") && !heard.contains("throughline:"), "{heard}");
    }
}
