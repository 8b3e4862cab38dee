//! A client cannot tell the proxy from Redis, on plain keys or on mapped ones.

mod access;
mod command_table;
mod expiry;
mod hidden;
mod key_specs;
mod large_replies;
mod limits;
mod modes;
mod plain;
mod protocol;
mod random;
mod schemas;
mod tracking;
mod transactions;
mod unnamed_keys;

use crate::harness::{Client, Proxy, Stack, USER_MAPS, USERS};

async fn start(schema: &str, maps: &str) -> (Stack, Proxy, Client) {
    let stack = Stack::start(schema).await;
    let proxy = stack.proxy(maps).start().await;
    let client = proxy.client().await;
    (stack, proxy, client)
}

async fn start_with_users() -> (Stack, Proxy, Client) {
    start(USERS, USER_MAPS).await
}

/// Plays lines of `command => reply`. A reply is its RESP with spaces for line breaks, and may end
/// in `...` to match a prefix.
async fn converse(client: &mut Client, script: &str) {
    for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (command, expected) = line.split_once(" => ").unwrap();
        let reply = client.call(command).await;
        let reply = String::from_utf8_lossy(&reply.raw).replace("\r\n", " ");
        let matches = match expected.strip_suffix("...") {
            Some(prefix) => reply.starts_with(prefix),
            None => reply.trim_end() == expected,
        };
        assert!(matches, "{command}: expected `{expected}`, got `{reply}`");
    }
}

async fn stored_name(stack: &Stack, id: u32) -> Option<String> {
    stack.sql.optional(&format!("SELECT name FROM users WHERE id = {id}")).await
}

pub fn peak_memory(proxy: &Proxy) -> usize {
    let Ok(status) = std::fs::read_to_string(format!("/proc/{}/status", proxy.process.pid()))
    else {
        return 0;
    };
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * 1024
}
