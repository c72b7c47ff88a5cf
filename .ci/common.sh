# shellcheck shell=bash
# Shared by the scripts that fetch the runtime and the tools.

set -euo pipefail
# nginx's workers run as another user and must be able to read the downloaded files.
umask 022

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# replace_file FILE MODE: atomically replaces FILE, which may be in use, with standard input.
replace_file() {
    cat >"$1.$$"
    chmod "$2" "$1.$$"
    mv -f "$1.$$" "$1"
}

# unpack_packages [--no-deps] ROOT SUITE PACKAGE...
unpack_packages() {
    "$repository/.ci/unpack" "$@"
}

# print_launcher ROOT PROGRAM [ARGUMENT...]: prints a script that runs PROGRAM with ROOT's libc.
# The script keeps its pid, and passes itself as argv[0], which nginx executes on SIGUSR2.
print_launcher() {
    local root=$1 program=$2 loaders
    shift 2
    loaders=("$root"/usr/lib/*-linux-*/ld-linux*.so.*)
    printf '#!/bin/sh\nexec'
    printf " '%s'" "${loaders[0]}" --library-path "${loaders[0]%/*}"
    # shellcheck disable=SC2016 # The launcher expands it.
    printf ' --argv0 "$0"'
    printf " '%s'" "$root/$program" "$@"
    printf ' "$@"\n'
}

get_os_codename() {
    sed -n 's/^VERSION_CODENAME=//p' /etc/os-release
}
