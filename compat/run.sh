#!/usr/bin/env bash
# Runs real clients and Redis's Tcl suite against the proxy. An argument picks tests by name.
# TL_REDIS_SERVER chooses the backend, such as a Redis 8 or a Valkey.
set -euo pipefail
source scripts/tools.sh
source compat/tools.sh

# Fetches Debian's Redis source with package lists of its own, leaving the system's alone.
fetch_redis_source() (
    command -v apt-get >/dev/null || die "set TL_REDIS_SOURCE to a checkout of Redis"
    need dpkg-source dpkg-dev
    mkdir -p "$1"/{lists/partial,sources}
    cd "$1"
    # shellcheck disable=SC2016 # apt expands these itself.
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
        'Identifier: Packages' 'Component: main' "Origin: $(. /etc/os-release && echo "${ID^}")" |
        sort -u >sources/redis.list
    options=(-qq -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$PWD/sources"
        -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${options[@]}" update
    apt-get "${options[@]}" source redis >/dev/null
    mv redis-*/ source
    ln -s "$(command -v redis-cli)" "$(command -v redis-benchmark)" source/src/
)

need_rust
need_redis
need_postgres
need tclsh tcl tcl-tk
need_compat_clients

if [ -z "${TL_REDIS_SOURCE:-}" ]; then
    export TL_REDIS_SOURCE=$PWD/target/redis-tcl/source
    [ -d "$TL_REDIS_SOURCE" ] || fetch_redis_source target/redis-tcl
fi

# The Tcl suite has timing assertions, so nothing runs beside it.
exec cargo test --locked --test compat -- --test-threads 1 --nocapture "$@"
