# shellcheck shell=bash
# Installs the clients under test and their linters. Source it after scripts/tools.sh.

need_compat_clients() {
    need_python_packages compat redis==8.2.1 ruff mypy
    need node nodejs node
    need npm npm node
    if [ ! compat/node/node_modules -nt compat/node/package-lock.json ]; then
        npm --prefix compat/node ci --silent
    fi
}
