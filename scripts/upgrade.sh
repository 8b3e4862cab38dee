#!/usr/bin/env bash
# Checks a fleet that moves from an earlier commit's binary to this one, and back.
# usage: ./dev upgrade [--debug] [COMMIT | BINARY] [OPTION...]
set -euo pipefail
source scripts/tools.sh

need_rust
need_redis
need_postgres

profile=release directory=release
if [ "${1:-}" = --debug ]; then
    profile=dev directory=debug
    shift
fi
earlier=ebd1244
if [[ $# -gt 0 && $1 != -* ]]; then
    earlier=$1
    shift
fi

# `--examples` selects the same features as the tests do, so that no dependency is compiled twice.
compile() {
    cargo build --locked --profile $profile --target-dir target --bins --examples
}

# build COMMIT BINARY
build() (
    heading "Building $earlier"
    compile
    mkdir -p "$(dirname "$2")"
    work=$(mktemp -d "$2.XXXX")
    trap 'rm -rf "$work"' EXIT
    # The compiled dependencies are copied, not shared: cargo would take one checkout for the other.
    mkdir -p "$work/target/$directory"
    cp -Rp target/$directory/{.fingerprint,build,deps} "$work/target/$directory"
    rm -rf "$work/target/$directory"/.fingerprint/throughline-*
    git archive "$1" | tar -x -C "$work"
    (cd "$work" && compile)
    mv "$work/target/$directory/throughline" "$2"
)

binary=$earlier
if [ ! -f "$binary" ]; then
    commit=$(git rev-parse --quiet --verify "$earlier^{commit}") ||
        die "$earlier is neither a commit of this repository nor a file"
    binary=$PWD/target/upgrade/$commit-$directory
    [ -x "$binary" ] || build "$commit" "$binary"
fi

exec cargo test --locked --profile $profile --bench chaos -- upgrade "$binary" "$@"
