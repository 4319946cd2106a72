# shellcheck shell=bash
# Debian packages, without ever installing, upgrading or restarting a PostgreSQL server.
# Standard output is left to the caller.

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif have sudo; then
        sudo "$@"
    else
        echo "Not root, and there is no sudo to run: $*" >&2
        return 1
    fi
}

# An unreachable third-party source should not stop us: what we need may be elsewhere.
refresh_lists() {
    [[ -n ${lists_are_fresh:-} ]] || as_root apt-get update -qq >&2 || true
    lists_are_fresh=yes
}

is_installed() {
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]
}

is_available() {
    [[ $(LC_ALL=C apt-cache policy "$1") =~ Candidate:\ [0-9] ]]
}

# satisfy DEPENDENCY...: takes names, or entries of a Depends field.
satisfy() {
    local plan options=(--yes -qq --no-install-recommends --no-remove -o DPkg::Lock::Timeout=120 -o Dpkg::Use-Pty=0)
    refresh_lists
    plan=$(LC_ALL=C apt-get satisfy --simulate "${options[@]}" "$@") || return
    grep -q '^Inst ' <<<"$plan" || return 0
    if grep '^Inst postgresql' <<<"$plan" >&2; then
        echo "Installing $* would change PostgreSQL's own packages. Please install them yourself." >&2
        return 1
    fi
    echo "Installing $(grep -c '^Inst ' <<<"$plan") packages for: ${*%% *}" >&2
    as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get satisfy "${options[@]}" "$@" >/dev/null
}

install_missing() {
    local package missing=()
    for package; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]} == 0)) || satisfy "${missing[@]}"
}

# unpack FOLDER PACKAGE...: extracts packages without installing them, and leaves the archives in FOLDER.
unpack() {
    local folder=$1 archive
    shift
    mkdir -p "$folder"
    refresh_lists
    echo "Unpacking $* into $folder" >&2
    (cd "$folder" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$@" >&2)
    for archive in "$folder"/*.deb; do
        dpkg-deb --extract "$archive" "$folder"
    done
}

# satisfy_libraries_of ARCHIVE...: installs the libraries that unpacked packages need, except LLVM and libpq.
satisfy_libraries_of() {
    local archive libraries
    mapfile -t libraries < <(
        for archive; do
            dpkg-deb --field "$archive" Depends
        done | sed 's/, /\n/g' | grep -E '^(lib|zlib|tzdata)' | grep -vE '^lib(llvm|pq)' | sort -u
    )
    satisfy "${libraries[@]}"
}

# download_source FOLDER PACKAGE: fetches the archives of a source package that has the name of its binary one.
# Of several versions it takes the oldest, the release's own, since a security update's may not be mirrored.
# Few machines list source repositories, so apt gets lists of its own and the system's stay as they are.
download_source() {
    local folder=$1 package=$2 version repository entry
    IFS='|' read -r _ version repository < <(LC_ALL=C apt-cache madison "$package" | grep 'Packages$' | tail -n 1)
    read -r repository _ <<<"$repository"
    mkdir -p "$folder"/apt/{sources,lists/partial}
    while read -r entry; do
        sed -E 's/^Types:.*/Types: deb-src/; s/^deb(-src)? /deb-src /' "$entry" >"$folder/apt/sources/${entry##*/}"
    done < <(grep -lsF "$repository" /etc/apt/sources.list /etc/apt/sources.list.d/*)
    local options=(-qq -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$folder/apt/sources"
        -o Dir::State::Lists="$folder/apt/lists" -o Dir::Cache="$folder/apt" -o APT::Sandbox::User="$(id -un)")
    (cd "$folder" && apt-get update "${options[@]}" && apt-get source --download-only "${options[@]}" "$package=${version// /}") >&2
}
