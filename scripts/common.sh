# shellcheck shell=bash
# What the scripts in this folder share.

SCRIPTS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck disable=SC2034
ROOT=$(dirname "$SCRIPTS")

# Downloads are kept outside the checkout, so that they outlive `make clean`.
# shellcheck disable=SC2034
CACHE=${PG_OUTBOX_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pg_outbox}
umask 022

fail() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

# PostgreSQL refuses to run as root. "nobody" cannot reach the files of a real cluster.
as_server_user() {
    if ((EUID == 0)); then
        setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups -- "$@"
    else
        "$@"
    fi
}

# once FOLDER COMMAND...: has COMMAND fill FOLDER, unless an earlier or a concurrent call has.
once() {
    local folder=$1
    shift
    mkdir -p "$(dirname "$folder")"
    {
        flock 9
        if [[ ! -e $folder/.complete ]]; then
            rm -rf "$folder"
            "$@" 9>&-
            touch "$folder/.complete"
        fi
    } 9>"$folder.lock"
}

# The major version, or 0 without Java.
java_version() {
    local banner
    banner=$(java -XX:-UsePerfData -version 2>&1) || true
    [[ $banner =~ version\ \"([0-9]+) ]] && echo "${BASH_REMATCH[1]}" || echo 0
}

# header_version PG_CONFIG: such as 15.20. `pg_config --version` may come from another package than the headers.
header_version() {
    sed -n 's/^#define PG_VERSION "\([0-9][0-9a-z.]*\).*/\1/p' "$("$1" --includedir-server)/pg_config.h"
}
