#!/usr/bin/env bash
# Checks formatting, and runs each language's linter on the tracked files.
set -euo pipefail
source scripts/tools.sh

# on_files PATTERN COMMAND...
on_files() {
    git ls-files -z "$1" | xargs -0 -r "${@:2}"
}

need_rust
need shellcheck
need luacheck lua-check luacheck

heading Rust
cargo fmt --check
cargo clippy --locked --all-targets -- -D warnings
cargo clippy --locked --all-targets --all-features -- -D warnings

heading Shell
git grep -lzE '^(#!.*(/| )(ba)?sh$|# shellcheck shell=)' -- ':!*.md' | xargs -0 shellcheck --external-sources

heading Lua
on_files '*.lua' luacheck --quiet

heading Clients and fuzz targets
compat/lint.sh
