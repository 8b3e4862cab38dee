# shellcheck shell=bash
# Installs the clients under test and their linters. Source it after scripts/tools.sh.

need_compat_clients() {
    need_python_packages compat redis==8.2.1 'django==5.2.*' 'django-stubs==5.2.*' \
        'psycopg[binary]==3.*' ruff mypy
    need node nodejs node
    need npm npm node
    if [ ! compat/node/node_modules -nt compat/node/package-lock.json ]; then
        npm --prefix compat/node ci --silent
    fi
}
