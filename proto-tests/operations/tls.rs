//! TLS on the listener, to Redis, to Postgres and on the replication connection.

use std::fs;

use super::assert_caches_and_follows;
use super::certificates::{Authority, Identity};
use crate::harness::{Port, Postgres, ProxyConfig, Redis, Stack, USER_MAPS, USERS, eventually};

const HOST: &str = "127.0.0.1";

fn listening_as(config: ProxyConfig, identity: &Identity) -> ProxyConfig {
    config.set("tls.cert_file", identity.cert.as_str()).set("tls.key_file", identity.key.as_str())
}

/// A Redis that also listens for TLS on `port`, and there demands a client certificate.
async fn redis_with_tls(authority: &Authority, name: &str, port: &Port) -> Redis {
    let identity = authority.issue(name);
    let settings = [
        ["--tls-port", &port.number.to_string()],
        ["--tls-cert-file", &identity.cert],
        ["--tls-key-file", &identity.key],
        ["--tls-ca-cert-file", &authority.file],
    ];
    Redis::start_with(settings.as_flattened()).await
}

/// A Postgres whose role `secure` needs TLS, a client certificate and the password `p@ss/word`.
async fn stack_with_postgres_tls(authority: &Authority, name: &str) -> Stack {
    let mut postgres = Postgres::start().await;
    let identity = authority.issue(name);
    for (name, path) in
        [("server.crt", &identity.cert), ("server.key", &identity.key), ("ca.crt", &authority.file)]
    {
        postgres.write_file(name, fs::read(path).unwrap());
    }
    postgres.write_file(
        "pg_hba.conf",
        "hostssl all secure all scram-sha-256 clientcert=verify-full\nhost all app,postgres all trust\n",
    );
    postgres.configure(&["ssl = on", "ssl_ca_file = 'ca.crt'"]);
    postgres.restart().await;
    let role = "CREATE ROLE secure LOGIN REPLICATION PASSWORD 'p@ss/word' IN ROLE app";
    postgres.admin().await.execute(role).await;
    Stack::of(postgres, Redis::start().await, USERS).await
}

fn secure_url(stack: &Stack, client: &Identity, mode: &str, trusted: &Authority) -> String {
    let url = stack.postgres.url_for("secure:p%40ss%2Fword", "shop");
    let Identity { cert, key } = client;
    format!("{url}?sslmode={mode}&sslrootcert={}&sslcert={cert}&sslkey={key}", trusted.file)
}

#[tokio::test]
async fn the_listener_admits_only_clients_with_a_certificate_from_its_authority() {
    let (authority, stack) = (Authority::new("ours"), Stack::start(USERS).await);
    let proxy = listening_as(stack.proxy(USER_MAPS), &authority.issue(HOST))
        .set("tls.client_ca_file", authority.file.as_str())
        .start_untrusted()
        .await;
    // A client that never starts its handshake holds up nobody.
    let _silent = proxy.client().await;
    let mut known =
        authority.connect(proxy.address(), Some(&authority.issue("app"))).await.unwrap();
    assert_eq!(known.call("GET name:1").await, "ada");
    // Larger than the socket's and TLS's buffers, so that a missing flush would stall it.
    let large = "x".repeat(8 << 20);
    assert_eq!(known.call_args(&["ECHO", &large]).await.text().len(), large.len());

    let other = Authority::new("theirs");
    for identity in [None, Some(&other.issue("app"))] {
        let mut refused = authority.connect(proxy.address(), identity).await.unwrap();
        assert_eq!(refused.try_call_args(&["GET", "name:1"]).await, None);
    }
}

#[tokio::test]
async fn sighup_replaces_the_certificate_and_keeps_connections() {
    let (old, new, stack) =
        (Authority::new("old"), Authority::new("new"), Stack::start(USERS).await);
    let identity = old.issue(HOST);
    let proxy = listening_as(stack.proxy(USER_MAPS), &identity).start_untrusted().await;
    let mut earlier = old.connect(proxy.address(), None).await.unwrap();
    assert!(new.connect(proxy.address(), None).await.is_err());

    fs::write(&identity.key, "half written").unwrap();
    proxy.signal(libc::SIGHUP);
    proxy.wait_for_log("cannot read a private key").await;
    assert_eq!(old.connect(proxy.address(), None).await.unwrap().call("PING").await, "PONG");

    identity.replace_with(&new.issue(HOST));
    proxy.signal(libc::SIGHUP);
    eventually("the new certificate", async || new.connect(proxy.address(), None).await.is_ok())
        .await;
    assert_eq!(earlier.call("GET name:1").await, "ada");
}

#[tokio::test]
async fn redis_is_reached_over_tls_only_with_a_certificate_that_verifies() {
    let (authority, port) = (Authority::new("ours"), Port::reserve());
    let redis = redis_with_tls(&authority, HOST, &port).await;
    let stack = Stack::of(Postgres::start().await, redis, USERS).await;
    let client = authority.issue("proxy");
    let config = stack
        .proxy(USER_MAPS)
        .set("redis.url", format!("rediss://{}", port.address()))
        .set("redis.ca_file", authority.file.as_str())
        .set("redis.cert_file", client.cert.as_str())
        .set("redis.key_file", client.key.as_str());
    let proxy = config.start().await;
    assert_caches_and_follows(&proxy, &stack.sql).await;
    let large = "x".repeat(8 << 20);
    assert_eq!(proxy.client().await.call_args(&["SET", "plain", &large]).await, "OK");

    let other = Authority::new("theirs");
    let wrong_authority = config.clone().set("redis.ca_file", other.file.as_str());
    let wrong_name = config.set("redis.url", format!("rediss://localhost:{}", port.number));
    for config in [wrong_authority, wrong_name] {
        let proxy = config.start_untrusted().await;
        assert!(proxy.call("STRLEN plain").await.is_error());
        proxy.wait_for_log("invalid peer certificate").await;
    }
}

#[tokio::test]
async fn a_url_from_a_managed_service_serves_queries_and_replication() {
    let authority = Authority::new("ours");
    let stack = stack_with_postgres_tls(&authority, HOST).await;
    let url = secure_url(&stack, &authority.issue("secure"), "verify-full", &authority);
    let proxy =
        stack.proxy(USER_MAPS).set("postgres.url", url).set("log.level", "trace").start().await;
    assert_caches_and_follows(&proxy, &stack.sql).await;
    let encrypted = "SELECT ssl FROM pg_stat_replication JOIN pg_stat_ssl USING (pid)";
    assert_eq!(stack.postgres.admin().await.value(encrypted).await, "t");
    for secret in ["p@ss", "p%40ss", "written"] {
        assert!(!proxy.log().contains(secret), "{secret} is in the log");
    }
}

#[tokio::test]
async fn each_sslmode_checks_what_libpq_checks() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let stack = stack_with_postgres_tls(&ours, "another-host").await;
    let client = ours.issue("secure");
    let connecting = |mode, trusted| {
        stack.proxy(USER_MAPS).set("postgres.url", secure_url(&stack, &client, mode, trusted))
    };
    for (mode, trusted) in [("verify-full", &ours), ("verify-ca", &theirs), ("require", &theirs)] {
        let proxy = connecting(mode, trusted).start_untrusted().await;
        assert!(proxy.call("GET name:1").await.is_error(), "{mode}");
        proxy.wait_for_log("invalid peer certificate").await;
    }
    for (mode, trusted) in [("verify-ca", &ours), ("prefer", &theirs)] {
        let proxy = connecting(mode, trusted).start().await;
        assert_caches_and_follows(&proxy, &stack.sql).await;
        proxy.terminate().await;
    }
}

#[tokio::test]
async fn the_replication_url_is_verified_too() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let stack = stack_with_postgres_tls(&ours, HOST).await;
    let url = secure_url(&stack, &ours.issue("secure"), "verify-ca", &theirs);
    let proxy = stack.proxy(USER_MAPS).set("postgres.replication_url", url).start_untrusted().await;
    proxy.wait_for_log("invalid peer certificate").await;
    assert_eq!(proxy.info("trusted").await, "no");
    assert_eq!(proxy.call("GET name:1").await, "ada");

    let refusals = || stack.postgres.process().log().matches("could not accept SSL").count();
    eventually("several more attempts", async || refusals() >= 5).await;
    assert_eq!(
        proxy.log().matches("no longer the follower").count(),
        1,
        "it kept taking the lease"
    );
}

#[tokio::test]
async fn sighup_renews_the_certificate_that_postgres_refuses() {
    let ours = Authority::new("ours");
    let (stack, theirs) = (stack_with_postgres_tls(&ours, HOST).await, Authority::new("theirs"));
    let client = theirs.issue("secure");
    let url = secure_url(&stack, &client, "verify-full", &ours);
    let proxy = stack.proxy(USER_MAPS).set("postgres.url", url).start_untrusted().await;
    assert!(proxy.call("GET name:1").await.is_error());

    client.replace_with(&ours.issue("secure"));
    proxy.signal(libc::SIGHUP);
    proxy.wait_until_trusted().await;
    assert_caches_and_follows(&proxy, &stack.sql).await;
}
