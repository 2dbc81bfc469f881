#!/bin/sh
# Usage: install.sh NEED... Installs, with apt, the system programs that are missing.
set -eu
PATH="$PATH:/usr/sbin"

has() { command -v "$1" >/dev/null; }

has_postgres() {
    [ -n "${OUTBOX_PG_BIN:-}" ] || has initdb && return
    for initdb in /usr/lib/postgresql/*/bin/initdb /usr/pgsql-*/bin/initdb \
        /opt/homebrew/opt/postgresql@*/bin/initdb /usr/local/opt/postgresql@*/bin/initdb; do
        [ -x "$initdb" ] && return
    done
    return 1
}

missing=""
for need in "$@"; do
    case "$need" in
    postgres) has_postgres || missing="$missing postgresql" ;;
    java) has javac || missing="$missing default-jdk-headless" ;;
    maven) has mvn || missing="$missing maven" ;;
    ps) has ps || missing="$missing procps" ;;
    venv)
        if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "Python 3.11 or later is needed. Name it: make PYTHON=python3.12 ..." >&2
            exit 1
        fi
        "$PYTHON" -c 'import ensurepip' 2>/dev/null || missing="$missing python3-venv"
        ;;
    *) has "$need" || missing="$missing $need" ;;
    esac
done
[ -n "$missing" ] || exit 0

give_up() {
    echo "Cannot install$missing: $1. Install these with your package manager, then try again." >&2
    exit 1
}

has apt-get || give_up "this machine has no apt-get"
sudo=""
if [ "$(id -u)" != 0 ]; then
    has sudo || give_up "you are not root, and there is no sudo"
    sudo=sudo
fi
echo "Installing$missing"
$sudo apt-get update -qq || give_up "apt-get update failed"
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing ||
    give_up "apt-get install failed"
