#!/usr/bin/env bash
# Usage: [DESTDIR=...] [PREFIX=/usr/local] [LUA_LIB_DIR=...] install.sh [BUILD_DIR]
#
# Installs the command, the library, the Lua and the alert rules. It starts and reloads nothing.
#
# Each release is an immutable directory named by its content hash: overwriting a loaded library
# crashes nginx, and a reload loads a library only if its path has changed.

set -euo pipefail
umask 022

source_directory=$(cd "$(dirname "$0")/.." && pwd)
build_directory=${1:-$source_directory}
DESTDIR=${DESTDIR:-}
PREFIX=${PREFIX:-/usr/local}
install_directory=$PREFIX/lib/waypost

# replace_symlink TARGET NAME: uses rename, so that NAME exists at all times.
replace_symlink() {
    mkdir -p "$(dirname "$DESTDIR$2")"
    ln -sfn "$1" "$DESTDIR$2.new"
    mv -fT "$DESTDIR$2.new" "$DESTDIR$2"
}

if [[ ! -f $build_directory/waypost || ! -f $build_directory/libwaypost.so ]]; then
    echo "error: $build_directory has no waypost and libwaypost.so: run 'make build' first." >&2
    exit 1
fi

mkdir -p "$DESTDIR$install_directory/releases"
staging=$(mktemp -d "$DESTDIR$install_directory/staging.XXXXXX")
trap 'rm -rf "$staging"' EXIT
install -m 755 "$build_directory/waypost" "$build_directory/libwaypost.so" "$staging"
cp -R "$source_directory/lua" "$source_directory/nginx/alerts.yml" "$staging"
chmod -R u=rwX,go=rX "$staging"

release=$(cd "$staging" && find . -type f -exec sha256sum {} + | LC_ALL=C sort | sha256sum)
release=releases/${release:0:16}
if [[ ! -d $DESTDIR$install_directory/$release ]]; then
    find "$staging" -exec sync {} +
    mv -T "$staging" "$DESTDIR$install_directory/$release"
fi

replace_symlink "$release" "$install_directory/current"
replace_symlink ../lib/waypost/current/waypost "$PREFIX/bin/waypost"
if [[ -n ${LUA_LIB_DIR:-} ]]; then
    replace_symlink "$install_directory/current/libwaypost.so" "$LUA_LIB_DIR/libwaypost.so"
    replace_symlink "$install_directory/current/lua/resty/waypost.lua" "$LUA_LIB_DIR/resty/waypost.lua"
    replace_symlink "$install_directory/current/lua/resty/waypost" "$LUA_LIB_DIR/resty/waypost"
fi
echo "Installed $DESTDIR$install_directory/$release."
