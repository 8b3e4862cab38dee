#!/usr/bin/env bash
# Checks cache.pml with Spin: each scenario must hold, and must fail without the rules beside it.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/tools.sh
need spin
need cc build-essential gcc

model=$PWD/model/cache.pml
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

# expect PATTERN DEFINITION...: the verifier's report must match.
expect() {
    spin "${@:2}" -a "$model"
    cc -O1 -w -DSAFETY -o pan pan.c
    ./pan -w22 >report
    if ! grep -q "$1" report || grep -q 'too small\|out of memory' report; then
        cat report
        die "expected '$1' with ${*:2}"
    fi
}

while IFS='|' read -r scenario rules; do
    read -ra definitions <<<"$scenario"
    expect 'errors: 0' "${definitions[@]}"
    echo "holds in $(awk '/states, stored/ { print $1 }' report) states: $scenario"
    for rule in $rules; do
        expect 'assertion violated' "${definitions[@]}" "-DWITHOUT=$rule"
        echo "  fails without $rule"
    done
done <<'SCENARIOS'
-DWRITERS=2 -DREADERS=2|INTENT OVERLAP WRITER_CAS READER_CAS
-DWRITERS=1 -DREADERS=2 -DWAL|VISIBILITY
-DWRITERS=2 -DREADERS=1 -DMEMORY|BARRIER STAMP
-DWRITERS=1 -DREADERS=1 -DWAL -DPURGE -DMEMORY|EPOCH
SCENARIOS
