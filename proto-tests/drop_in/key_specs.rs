//! A backend that does not say where commands have their keys cannot be used to pass a map by.

use throughline::redis::commands::CommandTable;
use throughline::resp::{Command, Frame};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::stored_name;
use crate::harness::{Redis, Relay, Reply, Stack, USER_MAPS, USERS, eventually};

/// Stands before a real Redis, and cuts each entry of COMMAND's reply to Dragonfly's seven elements.
async fn without_key_specs(redis: &Redis) -> (Relay, AbortOnDropHandle<()>) {
    let full = redis.client().await.call("COMMAND").await;
    let mut short = format!("*{}\r\n", full.items.len()).into_bytes();
    for entry in &full.items {
        short.extend(b"*7\r\n");
        entry.items[..7].iter().for_each(|element| short.extend(&element.raw));
    }
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), redis.address());
    let relay = Relay::to(listener.local_addr().unwrap()).await;
    let entries = full.items.len();
    let accept = async move {
        while let Ok((client, _)) = listener.accept().await {
            let short = short.clone();
            tokio::spawn(async move {
                let (mut from_client, mut to_client) = client.into_split();
                let (from_redis, mut to_redis) =
                    TcpStream::connect(target).await.ok()?.into_split();
                tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_redis).await });
                let mut from_redis = BufReader::new(from_redis);
                while let Some(reply) = Reply::read(&mut from_redis).await {
                    let is_table = reply.items.len() == entries;
                    to_client.write_all(if is_table { &short } else { &reply.raw }).await.ok()?;
                }
                Some(())
            });
        }
    };
    (relay, AbortOnDropHandle::new(tokio::spawn(accept)))
}

#[tokio::test]
async fn maps_are_refused_on_a_backend_without_key_specs() {
    let stack = Stack::start(USERS).await;
    let (backend, _task) = without_key_specs(&stack.redis).await;
    let config = stack.proxy(USER_MAPS).redis_via(&backend);
    let checked = config.run("check").await;
    assert_eq!(checked.assert_mentions("where commands have their keys").code, Some(2));
    config.expect_exit_2().await.assert_mentions("where commands have their keys");

    let without_maps = stack.proxy("").redis_via(&backend).start().await;
    assert_eq!(without_maps.call("HSET plain field 1").await, 1);
}

#[tokio::test]
async fn such_a_backend_that_comes_up_later_gets_no_command_on_a_mapped_key() {
    let stack = Stack::start(USERS).await;
    let (backend, _task) = without_key_specs(&stack.redis).await;
    backend.refuse(true);
    let proxy = stack.proxy(USER_MAPS).redis_via(&backend).start_untrusted().await;
    backend.refuse(false);
    eventually("Redis", async || proxy.call("SET plain 1").await == "OK").await;
    for command in ["HSET user:1 name x", "MSET plain 2 name:1 x", "EVAL return(1) 1 name:1"] {
        proxy.call(command).await.assert_error("mapped key");
    }
    assert_eq!(stack.redis.client().await.call("EXISTS user:1 name:1").await, 0);
    assert_eq!(stored_name(&stack, 1).await.unwrap(), "ada");
    proxy.wait_for_log("where commands have their keys").await;
}

#[tokio::test]
async fn any_argument_may_be_a_key_of_a_module_that_finds_its_own() {
    let redis = Redis::start().await;
    let reply = redis.client().await.call("COMMAND INFO get xread").await;
    let keys_of = |line: &str, flags: &[&'static str]| {
        let mut entries = Frame::parse(&reply.raw.clone().into()).unwrap().items().to_vec();
        for entry in &mut entries {
            let Frame::Array(elements) = entry else { unreachable!() };
            elements[2] =
                Frame::Array(flags.iter().map(|&flag| Frame::String(flag.into())).collect());
        }
        let table = CommandTable::parse(&Frame::Array(entries));
        let (command, mut keys) = (Command::new(&line.split(' ').collect::<Vec<_>>()), Vec::new());
        table.find(command.args()).unwrap().keys(command.args(), |at, _| keys.push(at));
        keys
    };
    assert_eq!(keys_of("get a b", &["module"]), [1]);
    assert_eq!(keys_of("get a b", &["module", "movablekeys"]), [1, 2]);
    assert_eq!(keys_of("xread streams a 0", &["movablekeys"]), [2]);
}
