#!/usr/bin/env bash
# Runs one of the programs in benches/, which start servers of their own.
set -euo pipefail
source scripts/tools.sh

need_rust
need_redis
need_postgres

program=$1
shift
if [ "$program" = bench ]; then
    need nutcracker
    exec cargo bench --locked --bench speed -- "$@"
elif [[ " $*" == *" --sabotage"* ]]; then
    # A debug build, so that target/release never holds a binary whose rules can be switched off.
    exec cargo test --locked --features sabotage --bench chaos -- "$program" "$@"
else
    exec cargo bench --locked --bench chaos -- "$program" "$@"
fi
