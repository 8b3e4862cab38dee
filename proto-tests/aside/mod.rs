//! `aside` maps: the application fills the cache.

mod any_command;
mod commands;
mod evictions;
mod hot_keys;
mod idling;
mod outages;
mod races;
mod steps;

use crate::harness::{Client, Proxy, ProxyConfig, Redis, Stack, USER_MAPS, USERS};
use crate::pair::{Pair, copy_of};

/// Longer than any test, so that no timeout does a rule's work.
const LONG: &str = "10min";
const LONG_MS: i64 = 600_000;

/// Map 0 is `page:<id>`, and the usual maps of `users` follow it.
fn maps(fill_timeout: &str) -> String {
    format!(
        "[[map]]\nkey = 'page:<id>'\ntable = 'users'\nmode = 'aside'\nfill_timeout = '{fill_timeout}'\n{USER_MAPS}"
    )
}

async fn start(fill_timeout: &str) -> Pair {
    start_with(fill_timeout, |config| config).await
}

async fn start_with(
    fill_timeout: &str,
    configure: impl FnOnce(ProxyConfig) -> ProxyConfig,
) -> Pair {
    let stack = Stack::start(USERS).await;
    let config = configure(stack.proxy(&maps(fill_timeout)));
    Pair::of(stack, config).await
}

async fn rename(pair: &Pair, id: u32, name: &str) {
    pair.change(&format!("UPDATE users SET name = '{name}' WHERE id = {id}")).await;
}

/// Like `set`, it uses a connection of its own.
async fn miss(proxy: &Proxy, key: &str) {
    proxy.call(&format!("GET {key}")).await.assert_nil();
}

async fn set(proxy: &Proxy, key: &str, value: &str) {
    assert_eq!(proxy.call(&format!("SET {key} {value}")).await, "OK");
}

async fn fill(proxy: &Proxy, key: &str, value: &str) {
    miss(proxy, key).await;
    set(proxy, key, value).await;
}

/// Asks Redis itself, since a miss through a proxy would count as a filler's.
async fn assert_copy(stack: &Stack, key: &str, expected: Option<&str>) {
    assert_eq!(copy_of(stack, key).await.as_deref(), expected, "the copy of {key}");
}

async fn life_ms(stack: &Stack, key: &str) -> i64 {
    stack.redis.client().await.call(&format!("PTTL {key}")).await.integer()
}

/// By Redis's clock, in Unix milliseconds.
async fn deadline_ms(stack: &Stack, key: &str) -> i64 {
    stack.redis.client().await.call(&format!("PEXPIRETIME {key}")).await.integer()
}

async fn now_ms(stack: &Stack) -> i64 {
    let time = stack.redis.client().await.call("TIME").await.texts();
    time[0].parse::<i64>().unwrap() * 1000 + time[1].parse::<i64>().unwrap() / 1000
}

async fn assert_missing(pair: &Pair, key: &str) {
    assert_eq!(life_ms(&pair.stack, key).await, -2, "{key} is in Redis");
}

/// Sends each command to the proxy and to a plain Redis, and compares the replies' bytes.
async fn assert_answers_as_redis(proxy: &mut Client, protocol: &str, commands: &[Vec<&[u8]>]) {
    let plain = Redis::start().await;
    let mut redis = plain.client().await;
    for client in [&mut redis, &mut *proxy] {
        assert!(!client.call(&format!("HELLO {protocol}")).await.is_error());
    }
    for command in commands {
        let (ours, theirs) = (proxy.call_args(command).await, redis.call_args(command).await);
        assert_eq!(ours, theirs, "{}", command.join(&b' ').escape_ascii());
    }
}

/// One command to a line or between semicolons. VALUE stands for `value`.
fn script<'a>(text: &'a str, value: &'a [u8]) -> Vec<Vec<&'a [u8]>> {
    let word = |word: &'a str| if word == "VALUE" { value } else { word.as_bytes() };
    text.split(['\n', ';']).map(|line| line.split_whitespace().map(word).collect()).collect()
}
