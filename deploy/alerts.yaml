# Prometheus alert rules. docs/guides/alerts.md says what to do about each.
# They take one `job` to be one fleet: the proxies that share a Redis database and a key prefix.
groups:
  - name: throughline
    rules:
      - alert: ThroughlineRedisDown
        expr: throughline_redis_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis"

      - alert: ThroughlinePostgresErrors
        expr: sum by (job) (rate(throughline_errors_total{backend="postgres"}[2m])) > 0.1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Loads or writes are failing in Postgres

      - alert: ThroughlineCacheBypassed
        expr: min by (job, map) (throughline_map_trusted) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Reads of {{ $labels.map }} are bypassing the cache"

      - alert: ThroughlineNoFollower
        expr: sum by (job) (throughline_follower_leader) == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: No proxy is following Postgres

      - alert: ThroughlineFollowerLagging
        # Half of the default max_staleness.
        expr: max by (job) (throughline_follower_lag_seconds) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The follower is {{ $value | humanizeDuration }} behind Postgres"

      - alert: ThroughlineRepeatedPurges
        expr: sum by (job) (increase(throughline_purges_total[30m])) > 5
        labels: { severity: warning }
        annotations:
          summary: The cache keeps being emptied

      - alert: ThroughlineSlowLoads
        expr: >-
          histogram_quantile(0.99,
            sum by (job, le) (rate(throughline_load_duration_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One load in a hundred takes over {{ $value | humanizeDuration }}"

      - alert: ThroughlineBacklogAging
        expr: max by (job) (throughline_write_behind_backlog_age_seconds) > 30
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A write has waited {{ $value | humanizeDuration }} to reach Postgres"

      - alert: ThroughlineBacklogLarge
        # Half of the default limits.max_backlog.
        expr: max by (job) (throughline_write_behind_backlog) > 50000
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} keys have writes that are not in Postgres yet"

      - alert: ThroughlineWritesRejected
        expr: max by (job) (throughline_write_behind_rejected) > 0
        labels: { severity: warning }
        annotations:
          summary: "Postgres rejected {{ $value }} acknowledged writes"
