# shellcheck shell=bash
# Finds or installs the programs that the other scripts need. Source it from the repository's root.

# Debian keeps servers in sbin, which an ordinary user's PATH lacks.
PATH=$PATH:/usr/sbin:$HOME/.cargo/bin

die() {
    echo "error: $*" >&2
    exit 1
}

heading() {
    printf '\n== %s\n' "$*"
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Debian starts a server as it installs it, unless policy-rc.d forbids that.
apt_install() (
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
        trap 'as_root rm -f $policy' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root tee $policy >/dev/null
        as_root chmod +x $policy
    fi
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"
)

# install_package DEBIAN_NAME HOMEBREW_NAME
install_package() {
    echo "Installing $1" >&2
    if command -v apt-get >/dev/null; then
        apt_install "$1" >&2
    elif command -v brew >/dev/null; then
        brew install "$2" >&2
    else
        die "install $1 with your package manager, then run this again"
    fi
}

# need PROGRAM [DEBIAN_NAME [HOMEBREW_NAME]]; each name defaults to the one before it.
need() {
    command -v "$1" >/dev/null || install_package "${2:-$1}" "${3:-${2:-$1}}"
}

need_rust() {
    command -v cargo >/dev/null || die "install Rust from https://rustup.rs, then run this again"
    need cc build-essential gcc
}

need_redis() {
    need redis-server redis-server redis
    need redis-cli redis-tools redis
}

# Prints the directory of initdb: the one on PATH, or else the last of the usual places.
find_postgres() {
    local initdb found=
    for initdb in /usr/lib/postgresql/*/bin/initdb /{opt/homebrew,usr/local}/opt/postgresql*/bin/initdb \
        "$(command -v initdb)"; do
        if [ -x "$initdb" ]; then found=$initdb; fi
    done
    [ -n "$found" ] && dirname "$(readlink -f "$found")"
}

# Exports TL_POSTGRES_BIN, unless it is set already.
need_postgres() {
    need pgrep procps proctools
    if [ -z "${TL_POSTGRES_BIN:-}" ]; then
        find_postgres >/dev/null || install_package postgresql postgresql@17
        TL_POSTGRES_BIN=$(find_postgres) || die "cannot find initdb; set TL_POSTGRES_BIN to its directory"
    fi
    export TL_POSTGRES_BIN
}

# need_python_packages NAME REQUIREMENT...: puts a virtual environment that holds them on PATH.
need_python_packages() {
    local environment=$PWD/target/venv/$1
    shift
    if [ "$(cat "$environment/installed" 2>/dev/null)" != "$*" ]; then
        python3 -c 'import ensurepip' 2>/dev/null || install_package python3-venv python
        python3 -m venv "$environment"
        "$environment/bin/pip" install --quiet --disable-pip-version-check "$@"
        echo "$*" >"$environment/installed"
    fi
    PATH=$environment/bin:$PATH
}
