#!/usr/bin/env bash
# Shows that the tests can fail: with each rule of the protocol disabled, the test that guards it must.
set -euo pipefail
source scripts/tools.sh

log=$(mktemp)
trap 'rm -f "$log"' EXIT
cargo test --locked --features sabotage --test proto --no-run

status=0
while read -r rule test; do
    TL_DISABLE_RULE=$rule cargo test --locked --features sabotage --test proto "::$test" </dev/null >"$log" 2>&1 || true
    # A timeout, or a proxy that does not start, would fail a test that checks nothing.
    if grep -q '0 passed; 1 failed' "$log" && ! grep -A1 -m1 'panicked at' "$log" | grep -qE 'timed out| exited'; then
        printf 'caught  %-16s%s\n' "$rule" "$test"
    else
        cat "$log"
        printf 'MISSED  %-16s%s\n' "$rule" "$test"
        status=1
    fi
done <<'RULES'
reader-cas      a_slow_load_does_not_overwrite_a_newer_write
writer-cas      the_last_commit_wins_when_the_first_reaches_redis_last
overlap         the_last_commit_wins_when_its_writer_began_first
intent          a_proxy_killed_after_its_commit_leaves_no_old_value
store-committed a_rejected_write_leaves_the_cache_as_postgres_is
shared-load     two_hundred_misses_on_two_proxies_cause_at_most_two_selects
other-maps      a_write_shows_at_once_through_the_rows_other_maps
evict-only      flushes_expiry_and_evictions_never_change_a_row
snapshot        mget_never_mixes_a_copy_with_a_later_load
visibility      a_commit_that_waits_for_a_standby_is_applied_once_it_shows
staleness       a_frozen_follower_cannot_stretch_the_bound
redis-identity  a_redis_restored_from_an_old_snapshot_is_not_believed
epoch           a_fill_in_flight_does_not_survive_a_purge
fresh-start     a_proxy_that_starts_beside_a_lagging_follower_shows_every_earlier_commit
barrier         a_late_invalidation_does_not_let_memory_answer
placeholder     a_copy_that_was_replaced_on_its_way_is_not_kept_in_memory
writer-wait     a_writer_outlasts_the_read_leases
reader-wait     a_reader_that_sees_a_write_early_outlasts_the_read_leases
aside-suspects  a_late_set_is_not_taken_for_that_of_a_later_miss
aside-cap       a_set_with_no_miss_does_not_outlive_the_oldest_recent_change
aside-doubt     a_flush_between_a_miss_and_its_set_lets_no_old_value_in
RULES
exit $status
