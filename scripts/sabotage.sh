#!/usr/bin/env bash
# Shows that the tests can fail: with each rule of the protocol disabled, the test that guards it must.
# A test names its rule in a comment, `// Fails without: RULE`. Arguments choose some of the rules.
set -euo pipefail
source scripts/tools.sh

log=$(mktemp)
trap 'rm -f "$log"' EXIT
cargo test --locked --features sabotage --test proto --no-run

# Prints each rule with the test that follows its comment.
guards() {
    grep -rhE '^// Fails without: |^async fn ' proto-tests --include='*.rs' |
        awk -F'[ (]' '/^\/\// { rules[$4]; next } { for (rule in rules) print rule, $3; delete rules }' | sort
}

status=0
while read -r rule test; do
    if [ $# -gt 0 ] && [[ " $* " != *" $rule "* ]]; then continue; fi
    TL_DISABLE_RULE=$rule cargo test --locked --features sabotage --test proto "::$test" </dev/null >"$log" 2>&1 || true
    # A timeout, or a proxy that does not start, would fail a test that checks nothing.
    if grep -q '0 passed; 1 failed' "$log" && ! grep -A1 -m1 'panicked at' "$log" | grep -qE 'timed out| exited'; then
        printf 'caught  %-24s%s\n' "$rule" "$test"
    else
        cat "$log"
        printf 'MISSED  %-24s%s\n' "$rule" "$test"
        status=1
    fi
done < <(guards)
exit $status
