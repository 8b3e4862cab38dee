#!/usr/bin/env bash
# Fuzzes the named targets, or all of them, for ten minutes each.
# usage: ./dev fuzz [--seconds N] [--debug] [TARGET...]
set -euo pipefail
source scripts/tools.sh

seconds=${FUZZ_SECONDS:-600} build=--release
while [[ ${1:-} == -* ]]; do
    case $1 in
        --seconds) seconds=${2:-} && shift $(($# > 1)) ;;
        --debug) build=--dev ;;
        *) die "usage: ./dev fuzz [--seconds N] [--debug] [TARGET...]" ;;
    esac
    shift
done
# To libFuzzer, 0 means no limit.
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "--seconds takes a whole number above 0"

need_rust
need c++ g++ gcc
cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
cp Cargo.lock fuzz/
# shellcheck disable=SC2046 # One word a target.
[ $# -gt 0 ] || set -- $(cargo fuzz list)

# The parsers have no unsafe code. Without a sanitizer, stable Rust can build the targets.
for target; do
    heading "$target"
    cargo fuzz run $build --sanitizer none --debug-assertions "$target" -- \
        -dict=fuzz/words.dict -max_total_time="$seconds" -timeout=10 -print_final_stats=1
done
