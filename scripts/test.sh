#!/usr/bin/env bash
# Runs every test. With arguments, runs only `cargo test` and hands them to it.
set -euo pipefail
source scripts/tools.sh

need_rust
need_redis
need_postgres
need redis-sentinel redis-sentinel redis
need pgbouncer
need spin

# The tests mostly wait for servers, so more of them than cores can run at once.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$(($(getconf _NPROCESSORS_ONLN) < 4 ? 4 : 8))}

if [ $# -gt 0 ]; then
    exec cargo test --locked "$@"
fi

heading Tests
cargo test --locked

heading "A short run under faults"
cargo test --locked --bench chaos -- chaos --seed 2 --minutes 0.3 --max-staleness 1s

heading "Each rule disabled in turn"
scripts/sabotage.sh

heading "The models"
model/check.sh
