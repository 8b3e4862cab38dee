#!/usr/bin/env bash
# Fuzzes the named targets, or all of them, for FUZZ_SECONDS each.
set -euo pipefail
source scripts/tools.sh

need_rust
need c++ g++ gcc
cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
cp Cargo.lock fuzz/
# shellcheck disable=SC2046 # One word a target.
[ $# -gt 0 ] || set -- $(cargo fuzz list)

# The parsers have no unsafe code. Without a sanitizer, stable Rust can build the targets.
for target; do
    heading "$target"
    cargo fuzz run --sanitizer none --debug-assertions "$target" -- \
        -dict=fuzz/words.dict -max_total_time="${FUZZ_SECONDS:-600}" -timeout=10
done
