#!/usr/bin/env bash
# Runs one of the programs in benches/ against the release binary.
set -euo pipefail
source scripts/tools.sh

need_rust
need_redis
need_postgres

program=$1
shift
case $program in
    bench)
        need nutcracker
        exec cargo bench --locked --bench speed -- "$@"
        ;;
esac
