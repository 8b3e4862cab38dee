//! How the proxy is doing, as TL.INFO, gauges and log lines.

use std::fmt::{Display, Write};
use std::sync::Arc;
use std::time::Duration;

use metrics::{counter, gauge, histogram};

use super::shared::Shared;
use crate::config::Source;
use crate::mapping::schema::Route;
use crate::trust::Distrust;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);

fn distrust(shared: &Shared, route: &Route) -> Option<Distrust> {
    match &route.map {
        Ok(map) => shared.engine.backends.trust.distrust(map),
        Err(fault) => Some(Distrust { kind: "unusable_map", explanation: fault.clone() }),
    }
}

pub fn first_distrust(shared: &Shared) -> Option<Distrust> {
    shared.engine.backends.schema.current().routes.iter().find_map(|route| distrust(shared, route))
}

pub fn info(shared: &Shared) -> String {
    let (engine, mut text) = (&shared.engine, String::from("# Throughline\r\n"));
    let mut line = |name: &str, value: &dyn Display| _ = write!(text, "{name}:{value}\r\n");
    let yes_no = |yes| if yes { "yes" } else { "no" };
    let doubt = first_distrust(shared);
    line("version", &env!("CARGO_PKG_VERSION"));
    line("clients", &shared.clients.get());
    line("redis", &if shared.redis_is_up() { "up" } else { "down" });
    line("source", &if shared.config.changes.source == Source::Wal { "wal" } else { "proxy-only" });
    line("follower", &if shared.follower.is_leading() { "leader" } else { "standby" });
    line("trusted", &yes_no(doubt.is_none()));
    if let Some(doubt) = doubt {
        line("reason", &doubt.explanation.split_whitespace().collect::<Vec<_>>().join(" "));
    }
    line("epoch", &engine.backends.trust.epoch_id().unwrap_or_default());
    if let Some(lag) = engine.backends.trust.lag() {
        line("heartbeat_age_ms", &lag.as_millis());
    }
    line("local_cache_bytes", &engine.backends.trust.local_bytes());
    let holds_lease = engine.backends.trust.links().is_ok_and(|links| links.holds_leases());
    line("read_lease", &if holds_lease { "held" } else { "none" });
    if engine.backends.config.get().queues_writes() {
        let backlog = engine.write_behind.backlog();
        line("backlog", &backlog.pending);
        line("backlog_age_ms", &backlog.age.as_millis());
        line("rejected_writes", &backlog.rejected);
    }
    for (nth, route) in engine.backends.schema.current().routes.iter().enumerate() {
        let stats = crate::mapping::stats::Stats::of(&route.config.key);
        let summary = format!(
            "key={},trusted={},local_hits={},redis_hits={},loads={},bypasses={},refused_stores={},writes={}",
            route.config.key,
            yes_no(distrust(shared, route).is_none()),
            stats.local_hits.get(),
            stats.redis_hits.get(),
            stats.loads.get(),
            stats.bypasses.get(),
            stats.refused_stores.get(),
            stats.writes.get(),
        );
        line(&format!("map{nth}"), &summary);
    }
    text
}

/// Keeps the gauges current, and logs each change of trust.
pub async fn report(shared: Arc<Shared>) {
    counter!("throughline_purges_total").increment(0);
    let _ = histogram!("throughline_load_duration_seconds");
    for backend in ["redis", "postgres"] {
        counter!("throughline_errors_total", "backend" => backend).increment(0);
    }
    let mut logged = None;
    loop {
        let doubt = first_distrust(&shared);
        if doubt != logged {
            match &doubt {
                Some(doubt) => {
                    tracing::warn!(kind = doubt.kind, "not using the cache: {}", doubt.explanation)
                }
                None => tracing::info!("the cache is trusted"),
            }
        }
        logged = doubt;
        set_gauges(&shared);
        tokio::time::sleep(REPORT_INTERVAL).await;
    }
}

fn set_gauges(shared: &Shared) {
    let (engine, flag) = (&shared.engine, |on: bool| f64::from(u8::from(on)));
    let mut kinds = Vec::new();
    for route in &engine.backends.schema.current().routes {
        let doubt = distrust(shared, route);
        gauge!("throughline_map_trusted", "map" => route.config.key.clone())
            .set(flag(doubt.is_none()));
        kinds.extend(doubt.map(|doubt| doubt.kind));
    }
    for kind in Distrust::KINDS {
        gauge!("throughline_untrusted", "reason" => kind).set(flag(kinds.contains(&kind)));
    }
    gauge!("throughline_follower_leader").set(flag(shared.follower.is_leading()));
    gauge!("throughline_follower_lag_seconds").set(engine.backends.trust.lag().unwrap_or_default());
    gauge!("throughline_redis_up").set(flag(shared.redis_is_up()));
    gauge!("throughline_clients").set(shared.clients.get() as f64);
    gauge!("throughline_local_cache_bytes").set(engine.backends.trust.local_bytes() as f64);
    let (data, control) = (
        engine.backends.databases.primary.connections(),
        engine.backends.databases.control.connections(),
    );
    gauge!("throughline_postgres_connections", "state" => "idle").set((data.0 + control.0) as f64);
    gauge!("throughline_postgres_connections", "state" => "busy").set((data.1 + control.1) as f64);
}
