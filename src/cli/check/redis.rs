//! The checks of Redis, and of the proxy's user there.

use super::report::Report;
use crate::backends::Backends;
use crate::redis::rules::RulesWatch;
use crate::redis::{Link, RedisError};
use crate::trust::leases::AckChannel;
use crate::trust::links::ShardLinks;
use crate::trust::ownership;
use crate::trust::record::Record;

/// Scripts with flags, which the cache depends on, arrived in this version.
const OLDEST_MAJOR_VERSION: u32 = 7;

pub async fn check(backends: &Backends, report: &mut Report) -> Result<(), RedisError> {
    let link = backends.endpoint.own_link(backends.endpoint.timeout).await?;
    let info = link.call(&["INFO"]).await?;
    if !check_server(info.text().unwrap_or_default(), report) {
        return Ok(());
    }
    let rules = RulesWatch::new(backends.endpoint.clone());
    rules.refresh(true).await?;
    if rules.current().as_ref().is_some_and(|rules| !rules.lists_users()) {
        report.warn(
            "Redis refuses ACL LIST, so only clients with the proxy's own login can use mapped \
             keys. If others must, grant the proxy's user +acl|list",
        );
    }
    if backends.config.get().maps.is_empty() {
        return Ok(());
    }
    if let Some(fault) = rules.current().as_ref().and_then(|rules| rules.commands.fault()) {
        report.fault(format!("`redis.url`: {fault}"));
        return Ok(());
    }
    let local_cache = backends.config.get().local_cache;
    let links =
        ShardLinks::open(&backends.endpoint, &backends.names, &local_cache, None, |_| {}).await?;
    Record::read(&links.shards).await?;
    report
        .expect("the proxy's Redis user may keep the cache", denied_writes(backends, &link).await?);
    let schema = backends.schema.current();
    if backends.config.get().queues_writes() {
        let fault = crate::engine::write_behind::fault(&links, &schema).await?;
        report.expect("Redis can keep the write-behind queue", &fault);
    }
    if schema.maps().next().is_some() {
        let foreign = backends.ownership.foreign_keys(&links.shards, &schema).await?;
        report
            .expect("no map matches someone else's keys", foreign.iter().map(ownership::complaint));
    }
    Ok(())
}

pub fn advice(error: &RedisError) -> &'static str {
    if error.is_denial() {
        "Check the login in `redis.url`, and that user's ACL."
    } else {
        "Check `redis.url`, and that the server is up."
    }
}

/// Returns whether this server can hold a cache at all.
fn check_server(info: &str, report: &mut Report) -> bool {
    let field = |name: &str| {
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default()
    };
    let version = field("redis_version");
    let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    let fault = if major.is_some_and(|major| major < OLDEST_MAJOR_VERSION) {
        Some(format!("Redis is version {version}; upgrade it to {OLDEST_MAJOR_VERSION}.0 or later"))
    } else if field("cluster_enabled") == "1" {
        Some(
            "`redis.url` leads to one node of a Redis Cluster; write it as redis+cluster://".into(),
        )
    } else if field("role") == "slave" {
        Some("`redis.url` leads to a replica; point it at the primary".into())
    } else {
        None
    };
    report.expect(&format!("Redis {version} accepts the proxy"), &fault);

    let fix = "Fix:\n    CONFIG SET maxmemory-policy volatile-lru";
    match (field("maxmemory"), field("maxmemory_policy")) {
        ("0" | "", _) => report.ok("Redis has no maxmemory, so only cache_ttl bounds the copies"),
        (_, "noeviction") => report.warn(format!(
            "maxmemory-policy is noeviction, so copies can fill Redis until it refuses the \
             application's own writes. {fix}"
        )),
        (_, policy) if policy.starts_with("allkeys") => report.warn(format!(
            "maxmemory-policy is {policy}, so Redis may evict the proxy's own records. That empties \
             the cache, and a write under way is then bounded only by max_staleness. {fix}"
        )),
        (_, policy) => report.ok(format!("maxmemory-policy {policy} spares the proxy's own records")),
    }
    fault.is_none()
}

/// Asks Redis about the writes that the scripts make, where it lets this user ask.
async fn denied_writes(backends: &Backends, link: &Link) -> Result<Vec<String>, RedisError> {
    let (names, config) = (&backends.names, backends.config.get().clone());
    let user = config.redis.url.username.as_deref().unwrap_or("default");
    let ack_channel = AckChannel::new(names).own();
    let mut commands = vec![
        vec!["HSET", &names.guards, "field", "value"],
        vec!["PUBLISH", &names.channel, "message"],
        vec!["PUBLISH", &ack_channel, "message"],
    ];
    for map in &config.maps {
        commands.extend([vec!["SET", &map.key, "value"], vec!["UNLINK", &map.key]]);
    }
    let mut denied = Vec::new();
    for command in commands {
        match link.call(&[&["ACL", "DRYRUN", user], &command[..]].concat()).await {
            Ok(verdict) if verdict.text() == Some("OK") => {}
            Ok(_) => denied.push(format!(
                "Redis user {user} may not run {} on {}; widen its rules with ACL SETUSER",
                command[0], command[1]
            )),
            Err(RedisError::Refused(_)) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(denied)
}
