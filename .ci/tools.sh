# shellcheck shell=bash
# Provisions the tools that the tests, the benchmarks and the linters need.

. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

tools_directory=$repository/target/tools
# For tools that are slow to compile or download. It is shared between checkouts.
cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/waypost

# use_tool NAME: makes NAME available to child processes, and fetches it if necessary.
use_tool() {
    case $1 in
    test-nginx) use_test_nginx ;;
    etcd) use_debian_tool etcd etcd-server usr/bin/etcd ;;
    haproxy) use_debian_tool haproxy haproxy usr/sbin/haproxy ;;
    traefik) use_conda_tool traefik 3.7 ;;
    caddy) use_conda_tool caddy 2.11 ;;
    ps) use_debian_tool ps procps usr/bin/ps ;;
    shellcheck) use_debian_tool shellcheck shellcheck usr/bin/shellcheck ;;
    luacheck)
        local usr=$tools_directory/luacheck/usr
        use_debian_tool luacheck lua-check usr/bin/lua5.1 \
            -e "package.path = [[$usr/share/lua/5.1/?.lua;$usr/share/lua/5.1/?/init.lua]]" \
            -e "package.cpath = [[$usr/lib/$(uname -m)-linux-gnu/lua/5.1/?.so]]" \
            "$usr/bin/luacheck"
        ;;
    stylua) use_crate stylua 2.6.0 --no-default-features --features luajit ;;
    emmylua_check) use_crate emmylua_check 0.25.1 ;;
    *) die "unknown tool $1." ;;
    esac
}

# use_debian_tool NAME PACKAGE PROGRAM [ARGUMENT...]: the installed NAME, or else Debian 13's.
use_debian_tool() {
    local name=$1 package=$2 root=$tools_directory/$1
    shift 2
    command -v "$name" >/dev/null && return
    unpack_packages "$root" trixie "$package" || die "$name is missing. Install it and try again."
    mkdir -p "$root/launcher"
    print_launcher "$root" "$@" | replace_file "$root/launcher/$name" 755
    PATH=$root/launcher:$PATH
}

# use_conda_tool NAME VERSION: the installed NAME, or else conda-forge's. For tools that are outdated
# or missing in Debian.
use_conda_tool() {
    local name=$1 root=$cache_directory/$1-$2
    command -v "$name" >/dev/null && return
    if [[ ! -x $root/bin/$name ]]; then
        command -v micromamba >/dev/null || die "$name is missing. Install it, or micromamba."
        micromamba create --quiet --yes --prefix "$root" --override-channels --channel conda-forge \
            "$name=$2" >&2
    fi
    # Appended, so that its dependencies shadow no system programs.
    PATH=$PATH:$root/bin
}

# use_crate NAME VERSION [CARGO_ARGUMENT...]: always VERSION, as results differ between versions.
use_crate() {
    local name=$1 version=$2 root=$cache_directory/$1-$2
    shift 2
    if [[ ! -x $root/bin/$name ]]; then
        # An optimized build takes minutes longer, and saves about one second per run.
        env -u CARGO_BUILD_BUILD_DIR CARGO_PROFILE_RELEASE_OPT_LEVEL=0 \
            CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=256 \
            nice cargo install --locked --root "$root" "$name@$version" "$@"
    fi
    PATH=$root/bin:$PATH
}

# Adds Test::Nginx, its dependencies and t/lib to PERL5LIB.
use_test_nginx() {
    local root=$tools_directory/test-nginx
    # Debian 14 is the first to package it. It is pure Perl, so any release can run it.
    unpack_packages --no-deps "$root" forky libtest-nginx-perl || die "cannot download Test::Nginx."
    listen_on_loopback "$root/usr/share/perl5/Test/Nginx/Util.pm"
    export PERL5LIB=$repository/t/lib:$root/usr/share/perl5${PERL5LIB:+:$PERL5LIB}
    perl -MIPC::Run -MList::MoreUtils -MLWP -MTest::Base -MTest::LongString -MText::Diff \
        -e 1 &>/dev/null || use_test_nginx_dependencies
}

# Test::Nginx has no setting for the listen address, and binds the wildcard address.
listen_on_loopback() {
    local wildcard='^\( *listen  *\)\([$]ServerPort\)'
    if grep -q "$wildcard" "$1"; then
        sed -i "s/$wildcard/\\1127.0.0.1:\\2/" "$1"
    fi
    grep -q 'listen  *127.0.0.1:[$]ServerPort' "$1" || die "cannot patch $1 to listen on loopback only."
}

# Some are compiled for one version of Perl, so they come from the host's Debian release.
use_test_nginx_dependencies() {
    local root=$tools_directory/perl vendor_arch
    local packages=(libipc-run-perl liblist-moreutils-perl libtest-base-perl
        libtest-longstring-perl libtext-diff-perl libwww-perl)
    unpack_packages "$root" "$(get_os_codename)" "${packages[@]}" ||
        die "Test::Nginx needs Perl packages that are missing: ${packages[*]}."
    vendor_arch=$(perl -MConfig -e 'print $Config{vendorarch}')
    PERL5LIB+=:$root/usr/share/perl5:$root$vendor_arch
}
