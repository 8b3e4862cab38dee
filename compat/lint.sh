#!/usr/bin/env bash
# Lints the compatibility tests, which the default build leaves out.
set -euo pipefail
source scripts/tools.sh
source compat/tools.sh

need_compat_clients
cargo clippy --locked --test compat -- -D warnings
ruff check --quiet --no-cache compat/python
ruff format --quiet --no-cache --check compat/python
mypy --strict --cache-dir target/mypy compat/python
npm --prefix compat/node run --silent lint
