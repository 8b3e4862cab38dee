//! /metrics, and the files in deploy/ that rely on it.

use std::collections::BTreeSet;

use crate::harness::{Proxy, Stack, USER_MAPS, USERS, eventually};

const ALERTS: &str = include_str!("../../deploy/alerts.yaml");
const DASHBOARD: &str = include_str!("../../deploy/dashboard.json");
const METRICS_PAGE: &str = include_str!("../../docs/reference/metrics.md");
const ALERTS_PAGE: &str = include_str!("../../docs/guides/alerts.md");

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.strip_prefix("throughline_").is_some_and(|rest| !rest.is_empty()))
        .collect()
}

/// The sum of the series of `name` whose labels include `label`.
async fn total(proxy: &Proxy, name: &str, label: &str) -> f64 {
    let (_, page) = proxy.http_get("/metrics").await;
    let series = page.lines().filter(|line| line.starts_with(name) && line.contains(label));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[tokio::test]
async fn every_metric_in_the_dashboard_alerts_and_manual_exists_and_has_help() {
    let stack = Stack::start(USERS).await;
    let standby = stack.postgres.standby().await;
    let behind = "[[map]]\nkey = 'visits:<id>'\ntable = 'counters'\nmode = 'write-behind'\n\
                  string = 'visits'\non_del = 'evict'";
    stack.sql.execute("CREATE TABLE counters (id int PRIMARY KEY, visits int)").await;
    let config =
        stack.proxy(&format!("{USER_MAPS}{behind}")).set("postgres.replica_url", standby.url());
    let proxy = config.start().await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    let surveyed = async || proxy.http_get("/metrics").await.1.contains("rejections_total");
    eventually("the first look at the backlog", surveyed).await;
    let (_, page) = proxy.http_get("/metrics").await;
    let exported = metric_names(&page);
    assert_eq!(page.matches("# HELP").count(), page.matches("# TYPE").count(), "{page}");
    for file in [ALERTS, DASHBOARD, METRICS_PAGE, ALERTS_PAGE] {
        let named = metric_names(file);
        assert!(!named.is_empty());
        assert_eq!(
            named.difference(&exported).collect::<Vec<_>>(),
            [&""; 0],
            "missing from:\n{page}"
        );
    }
}

#[test]
fn the_manual_explains_every_alert() {
    for alert in ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(ALERTS_PAGE.contains(alert), "{alert} is not in docs/guides/alerts.md");
    }
}

#[tokio::test]
async fn metrics_count_traffic_without_naming_keys_and_show_an_outage() {
    let mut stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    let mut client = proxy.client().await;
    for command in ["GET name:1", "GET name:1", "GET name:1", "SET name:2 new"] {
        assert!(!client.call(command).await.is_error());
    }
    let shows = async |name: &str, label: &str, expected: f64| {
        let name = format!("throughline_{name}");
        let what = format!("{name} {label} to be {expected}");
        eventually(&what, async || total(&proxy, &name, label).await == expected).await;
    };
    shows("reads_total", "map=\"name:<id>\"", 3.0).await;
    shows("reads_total", "source=\"load\"", 1.0).await;
    shows("writes_total", "map=\"name:<id>\"", 1.0).await;
    shows("write_duration_seconds_count", "", 1.0).await;
    shows("clients", "", 1.0).await;
    shows("map_trusted", "", 2.0).await;
    shows("follower_leader", "", 1.0).await;
    shows("redis_up", "", 1.0).await;
    shows("untrusted", "", 0.0).await;
    assert!(!proxy.http_get("/metrics").await.1.contains("name:1"));

    stack.redis.stop();
    shows("redis_up", "", 0.0).await;
    shows("map_trusted", "", 0.0).await;
    shows("untrusted", "", 1.0).await;
    assert_eq!(client.call("GET name:1").await, "ada");
    shows("reads_total", "source=\"bypass\"", 1.0).await;
    assert_eq!(proxy.http_get("/readyz").await.0, 200);
}
