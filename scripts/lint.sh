#!/usr/bin/env bash
# Checks formatting, and runs each language's linter on the tracked files.
set -euo pipefail
source scripts/tools.sh

# on_files PATTERN COMMAND...
on_files() {
    git ls-files -z "$1" | xargs -0 -r "${@:2}"
}

# all_used MANIFEST SECTION PATH...: each crate in that section must be named by Rust code there.
all_used() {
    local crate
    sed -n "/^\[$2\]/,/^\[/s/^\([a-z0-9_-]*\) *=.*/\1/p" "$1" | while read -r crate; do
        git grep -qE "(^|[^:_[:alnum:]])${crate//-/_}::" -- "${@:3}" ||
            die "nothing uses $crate: remove it from [$2] in $1"
    done
}

need_rust
need shellcheck
need luacheck lua-check luacheck

heading Dependencies
all_used Cargo.toml dependencies 'src/*.rs'
all_used Cargo.toml dev-dependencies '*.rs'
all_used fuzz/Cargo.toml dependencies 'fuzz/*.rs'

heading Rust
cargo fmt --check
cargo clippy --locked --all-targets -- -D warnings
cargo clippy --locked --all-targets --all-features -- -D warnings

heading Fuzz targets
cargo fmt --check --manifest-path fuzz/Cargo.toml
cp Cargo.lock fuzz/
cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features -- -D warnings

heading Shell
git grep -lzE '^(#!.*(/| )(ba)?sh$|# shellcheck shell=)' -- ':!*.md' | xargs -0 shellcheck --external-sources

heading Lua
on_files '*.lua' luacheck --quiet

heading Clients
compat/lint.sh
