//! The HELP line of each metric.

use metrics::{describe_counter, describe_gauge, describe_histogram};

pub fn describe_metrics() {
    for (name, help) in [
        ("reads_total", "Keys read, by where the value came from"),
        ("writes_total", "Writes to mapped keys"),
        ("refused_stores_total", "Values kept out of the cache because a change overtook them"),
        ("errors_total", "Failed calls to a backend"),
        ("standby_loads_total", "Attempts to load from the standby, by outcome"),
        ("write_behind_rejections_total", "Queued writes that Postgres rejected"),
        ("write_behind_dropped_rejections_total", "Records of rejected writes that found no room"),
        ("purges_total", "Purges of the cache by this proxy"),
    ] {
        describe_counter!(format!("throughline_{name}"), help);
    }
    for (name, help) in [
        ("map_trusted", "1 while the map's cache is in use"),
        ("untrusted", "1 while some map is bypassed for this reason"),
        ("follower_leader", "1 on the proxy that follows Postgres"),
        ("follower_lag_seconds", "Age of the last heartbeat that the follower applied"),
        ("redis_up", "1 while Redis answers"),
        ("postgres_connections", "Pooled connections to Postgres"),
        ("write_behind_backlog", "Keys with writes still to reach Postgres"),
        ("write_behind_backlog_age_seconds", "Age of the oldest write still to reach Postgres"),
        ("write_behind_rejected", "Rejected writes that are kept in Redis"),
        ("clients", "Open client connections"),
        ("local_cache_bytes", "Size of the local cache"),
    ] {
        describe_gauge!(format!("throughline_{name}"), help);
    }
    for (name, help) in [
        ("load_duration_seconds", "Time to load a batch of misses from Postgres"),
        ("write_duration_seconds", "Time to write to Postgres and the cache"),
        ("redis_call_duration_seconds", "Time of one of the cache's script calls"),
    ] {
        describe_histogram!(format!("throughline_{name}"), help);
    }
}
