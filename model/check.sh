#!/usr/bin/env bash
# Checks the models with Spin: each scenario must hold, and must fail without the rules beside it.
# `check.sh full` adds larger scenarios.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/tools.sh
need spin
need cc build-essential gcc

models=$PWD/model
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

# expect PATTERN DEFINITION...: the verifier's report on $model must match.
expect() {
    local pattern=$1
    shift
    spin "${@/#/-D}" -a "$models/$model.pml"
    cc "$optimise" -w -DSAFETY -o pan pan.c
    ./pan -w22 >report || true
    if ! grep -q "$pattern" report || grep -q 'too small\|out of memory' report; then
        cat report
        die "expected '$pattern' of $model.pml with $*"
    fi
}

# needs RULES DEFINITION...: the scenario holds, and fails without each of the rules.
needs() {
    local rule rules=$1
    shift
    expect 'errors: 0' "$@"
    ! grep 'not completed' report || die "the search of $model.pml with $* did not finish"
    echo "$model.pml holds in $(awk '/states, stored/ { print $1 }' report) states: $*"
    for rule in $rules; do
        expect 'assertion violated' "$@" "$without$rule"
        echo "  fails without $rule"
    done
}

model=cache without=WITHOUT= optimise=-O1
needs 'INTENT OVERLAP WRITER_CAS READER_CAS' WRITERS=2 READERS=2
needs VISIBILITY WRITERS=1 READERS=2 WAL
needs 'BARRIER STAMP' WRITERS=2 READERS=1 MEMORY
needs EPOCH WRITERS=1 READERS=1 WAL PURGE MEMORY

model=instant optimise=-O0
needs 'CONFIRM BARRIER'
model=watch
needs 'MARK SECOND_LOOK BEFORE_COMMIT UNDER_LOCK'

model=lease optimise=-O1
needs 'ACK BEFORE_COMMIT PROBATION VIEW_EXPIRY SECOND_LOOK PING LOST_ROSTER' LOSS

# These searches are over sooner than an optimising compiler would be.
model=behind without=WITHOUT= optimise=-O0
needs 'DELTAS LANDED LOCK SEAL ENQUEUE_CAS SETTLE_CAS' ADD
needs STAYS_DELETED DELETE WRITES=2
needs 'FENCE LANDED' RESTORE WRITES=2
needs LANDED RESTORE SETS WRITES=2

model=aside without=NO_ optimise=-O0
needs 'SUSPECTS SPARE_VOTE' FILLERS=2 ROUNDS=2 CHANGES=2
needs 'CAP OLDEST_CHANGE' FILLERS=1 CHANGES=2 BLIND
needs LAST_MOMENT FILLERS=1 CHANGES=2 BLIND RENEW
needs STRAGGLERS FILLERS=1 PUT
needs 'DOUBT DOUBTFUL_ANSWERS' FILLERS=2 LOSS
needs PAUSE FILLERS=2 ROUNDS=4 QUICK T=3 PAUSE=2 HORIZON=6
needs CUTS STEPS FILLERS=2 ROUNDS=2 CHANGES=2 HORIZON=5
needs VOTES HOT CHANGES=8
needs WRITE_OFF HOT CHANGES=8 UNIQUE
if [ "${1:-}" = full ]; then
    needs '' FILLERS=3 ROUNDS=2 CHANGES=2
    needs '' FILLERS=2 ROUNDS=2 CHANGES=2 HORIZON=4 BLIND
    needs '' FILLERS=2 ROUNDS=2 CHANGES=2 LOSS
    needs '' FILLERS=2 ROUNDS=5 QUICK T=3 PAUSE=2 HORIZON=7
    model=behind optimise=-O1
    needs '' RESTORE ADD
fi
