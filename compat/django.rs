//! One Django site, unchanged, on plain Redis and on an `aside` map.

use std::process::Command;

use crate::harness::{Process, Stack, USERS};

/// Django puts a prefix and a version before each key.
const MAP: &str = "[[map]]\nkey = ':1:page:<id>'\ntable = 'users'\nmode = 'aside'";

/// The two pages that the site serves after ada became grace, and bob barbara, under its views.
async fn pages(stack: &Stack, cache_port: u16) -> String {
    let ports = [cache_port, stack.postgres.port()].map(|port| port.to_string());
    Process::run(Command::new("python3").arg("compat/python/django_cache.py").args(ports)).await
}

#[tokio::test]
async fn a_race_leaves_stale_pages_on_plain_redis() {
    let stack = Stack::start(USERS).await;
    assert_eq!(pages(&stack, stack.redis.port()).await, "ada bob\n");
}

#[tokio::test]
async fn the_same_race_leaves_none_through_the_proxy() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAP).start().await;
    assert_eq!(pages(&stack, proxy.port()).await, "grace barbara\n");
}
