#!/usr/bin/env bash
# Runs config.example.toml against a private Postgres and Redis, until a signal ends it.
set -euo pipefail
source scripts/tools.sh

need_rust
need_redis
need_postgres
cargo build --locked --release
throughline=${CARGO_TARGET_DIR:-target}/release/throughline

# Both servers listen only on sockets in this directory, so they cannot meet any other server.
directory=$(mktemp -d /tmp/throughline-demo.XXXXXX)
proxy_pid='' redis_pid=''

# Postgres refuses to run as root.
postgres_program() (
    cd /
    if [ "$(id -u)" = 0 ]; then
        runuser -u postgres -- "$TL_POSTGRES_BIN/$1" "${@:2}"
    else
        "$TL_POSTGRES_BIN/$1" "${@:2}"
    fi
)

clean_up() {
    trap '' INT TERM HUP
    for pid in $proxy_pid $redis_pid; do
        kill "$pid" 2>/dev/null || true
        wait "$pid" || true
    done
    postgres_program pg_ctl stop --pgdata "$directory/data" --mode immediate >/dev/null 2>&1 || true
    rm -rf "$directory"
}
trap clean_up EXIT
trap 'exit 0' INT TERM HUP

# wait_until PID COMMAND...: fails if the process ends first, or after a minute.
wait_until() {
    for _ in $(seq 600); do
        "${@:2}" >/dev/null 2>&1 && return
        kill -0 "$1" 2>/dev/null || return 1
        sleep 0.1
    done
    return 1
}

start_postgres() {
    if [ "$(id -u)" = 0 ]; then chown postgres "$directory"; fi
    postgres_program initdb --username postgres --auth trust --encoding UTF8 --locale C --no-sync "$directory/data"
    postgres_program pg_ctl start --pgdata "$directory/data" --log "$directory/postgres.log" \
        --options "-c wal_level=logical -c listen_addresses= -k $directory"
    "$TL_POSTGRES_BIN/psql" -X -v ON_ERROR_STOP=1 -h "$directory" -U postgres -f scripts/demo.sql
}

start_redis() {
    redis-server --port 0 --unixsocket "$directory/redis.sock" --save '' --dir "$directory" &
    redis_pid=$!
    wait_until "$redis_pid" redis-cli -s "$directory/redis.sock" PING || die "Redis did not start"
}

start_proxy() {
    : >"$directory/proxy.log"
    "$throughline" serve --config config.example.toml 2>>"$directory/proxy.log" &
    proxy_pid=$!
    wait_until "$proxy_pid" grep -q listening "$directory/proxy.log"
}

# Prints a command as one would type it, and runs it.
show() {
    local line='' word
    for word in "$@"; do
        if [[ $word == *' '* ]]; then line+=" \"$word\""; else line+=" $word"; fi
    done
    echo "\$$line"
    "$@"
}

is_trusted() {
    "${redis[@]}" TL.INFO | grep -q trusted:yes
}

heading "Starting Postgres, Redis and the proxy"
unset "${!PG@}" "${!THROUGHLINE_@}" REDISCLI_AUTH
PATH=$PATH:$TL_POSTGRES_BIN
start_postgres >/dev/null
start_redis >/dev/null
export THROUGHLINE_REDIS_URL=unix://$directory/redis.sock
export THROUGHLINE_POSTGRES_URL="postgres://app@${directory//\//%2F}/shop"
# If the example's ports are taken, any free ones will do.
start_proxy || THROUGHLINE_LISTEN=127.0.0.1:0 THROUGHLINE_HTTP_LISTEN=127.0.0.1:0 start_proxy ||
    die "the proxy did not start: $(cat "$directory/proxy.log")"

port=$(sed -En 's/.*listening.*address[^0-9]*127\.0\.0\.1:([0-9]+).*/\1/p' "$directory/proxy.log")
redis=(redis-cli -p "$port")
sql=(psql -h "$directory" -U app shop)
wait_until "$proxy_pid" is_trusted || die "the cache is not in use: $(cat "$directory/proxy.log")"

heading "A miss loads the row from Postgres"
show "${redis[@]}" HGETALL user:1

heading "The next read is a hit: the count of loads stays at 1"
show "${redis[@]}" HGET user:1 name
"${redis[@]}" TL.INFO | grep 'key=user:'

heading "A write is in Postgres before it is answered"
show "${redis[@]}" HINCRBY user:1 visits 1
show "${sql[@]}" -c "SELECT * FROM users WHERE id = 1" | cat

heading "An SQL update reaches the cache by itself; TL.WAIT returns once it has"
show "${sql[@]}" -c "UPDATE users SET name = 'Ada Lovelace' WHERE id = 1"
show "${redis[@]}" TL.WAIT
show "${redis[@]}" HGET user:1 name

heading "Try these in another terminal. Ctrl-C here stops everything and removes the data"
cat <<TRY
${redis[*]} GET profile:2
${redis[*]} HSET user:4 name Barbara
${redis[*]} TL.EXPLAIN user:4
${sql[*]}
TRY
wait "$proxy_pid" || die "the proxy stopped: $(cat "$directory/proxy.log")"
