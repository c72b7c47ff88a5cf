#!/usr/bin/env bash
# Usage: setup.sh [--revert]
#
# Installs or upgrades a Waypost node from an unpacked release, and applies the config if it exists.
# On failure it rolls back to the services that were running. --revert restores the daemon and the
# nginx that Waypost replaced. See docs/install.md.

set -euo pipefail
umask 022
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

script_directory=$(cd "$(dirname "$0")" && pwd)
config=${ATLAS_PROXY_CONTROL_CONFIG:-/etc/atlas/proxy-control.toml}
install_directory=/usr/local/lib/waypost
unit_directory=/etc/systemd/system
backup_directory=/var/lib/waypost/replaced
control_units=(atlas-proxy-control.socket atlas-proxy-control.service)
nginx_units=(openresty.service nginx.service)

# Each file that this script installs, and its source.
declare -A sources=(
    [$unit_directory/waypost.service]=systemd/waypost.service
    [$unit_directory/atlas-proxy-control.socket]=systemd/atlas-proxy-control.socket
    [$unit_directory/atlas-proxy-control.service]=systemd/atlas-proxy-control.service
    [$unit_directory/openresty.service.d/waypost.conf]=systemd/superseded.conf
    [$unit_directory/nginx.service.d/waypost.conf]=systemd/superseded.conf
    [/etc/logrotate.d/waypost]=logrotate.conf
    [/opt/atlas/proxy-control/bin/proxy-control]=proxy-control
)

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

is_active() {
    systemctl is-active --quiet "$1"
}

# systemctl fails on a unit that does not exist.
stop_units() {
    local unit
    for unit; do
        [[ $(systemctl show --value --property LoadState "$unit") == not-found ]] ||
            systemctl stop --quiet "$unit"
    done
}

run_apt_get() {
    # A new machine's unattended upgrade may hold the lock.
    DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get --yes --quiet \
        -o DPkg::Lock::Timeout=300 -o Dpkg::Options::=--force-confold --no-install-recommends "$@"
}

# has_candidate PACKAGE MINIMUM_VERSION
has_candidate() {
    local version
    version=$(LC_ALL=C apt-cache policy "$1" | sed -n 's/^ *Candidate: \([0-9]*:\)\?\([0-9]\)/\2/p')
    dpkg --compare-versions "${version:-0}" ge "$2"
}

# The distribution's nginx is preferred, because apt on Debian 13 rejects openresty.org's key.
install_nginx() {
    local ID VERSION_CODENAME
    eval "$(grep -E '^(ID|VERSION_CODENAME)=' /etc/os-release)"
    [[ $ID == ubuntu || $ID == debian ]] || die "install OpenResty 1.27.1 or later, and try again."
    run_apt_get update
    if has_candidate nginx 1.25.5 && has_candidate libnginx-mod-http-lua 0.10.28; then
        echo "Installing this system's nginx."
        run_apt_get install nginx libnginx-mod-http-lua libnginx-mod-stream ca-certificates
    else
        install_openresty "$ID" "$VERSION_CODENAME"
    fi
    waypost runtime >/dev/null
}

# install_openresty DISTRIBUTION CODENAME
install_openresty() {
    local repository=https://openresty.org/package component=main
    local key=/etc/apt/keyrings/openresty.asc list=/etc/apt/sources.list.d/openresty.list
    [[ $1 == ubuntu ]] || component=openresty

    echo "Installing OpenResty from $repository."
    run_apt_get install ca-certificates curl
    mkdir -p "${key%/*}" /etc/apt/sources.list.d
    curl --fail --silent --show-error --location --retry 3 --output "$key" "$repository/pubkey.gpg" ||
        die "cannot reach $repository. Install OpenResty 1.27.1 or later, and try again."
    [[ $(dpkg --print-architecture) != arm64 ]] || repository+=/arm64
    # apt rejects a source that is listed twice with different keys.
    if ! grep -rqs '^[^#]*openresty.org/package' /etc/apt/sources.list{,.d}; then
        echo "deb [signed-by=$key] $repository/$1 $2 $component" >"$list"
        if ! run_apt_get update; then
            # Otherwise every later `apt-get update` would fail.
            rm "$list"
            die "apt cannot use $repository on $2. Install OpenResty 1.27.1 or later, and try again."
        fi
    fi
    run_apt_get install openresty
}

prepare_machine() {
    waypost --version >/dev/null || die "this release was built for another architecture or a newer glibc."
    waypost runtime >/dev/null || install_nginx
    command -v logrotate >/dev/null || { run_apt_get update && run_apt_get install logrotate; }
    id waypost &>/dev/null ||
        useradd --system --user-group --home-dir /nonexistent --shell /usr/sbin/nologin waypost
    mkdir -p /var/lib/nginx/acme /var/log/nginx
    # The workers read ACME challenges under /var/lib/nginx, and reopen logs in /var/log/nginx.
    chmod o+x /var/lib/nginx /var/log/nginx
}

install_files() {
    local path mode
    for path in "${!sources[@]}"; do
        mode=644
        [[ $path != */bin/* ]] || mode=755
        install -D -m "$mode" "$script_directory/${sources[$path]}" "$path.new"
        mv -fT "$path.new" "$path"
    done
    systemctl daemon-reload
    systemctl enable --quiet waypost.service
}

# Stops the old daemon, so that its state file is final, and moves its files to $backup_directory.
back_up_old_services() {
    local unit path old_rules
    mkdir -p "$backup_directory/files"
    for unit in "${control_units[@]}" "${nginx_units[@]}"; do
        if is_active "$unit"; then echo "$unit"; fi
    done >>"$backup_directory/active-units"
    stop_units "${control_units[@]}"
    # logrotate rejects two rules for one log, and an old rule would signal the old nginx.
    mapfile -t old_rules < <(grep -ls '^[^#]*/var/log/nginx/' /etc/logrotate.d/*)
    for path in "${!sources[@]}" "$unit_directory"/atlas-proxy-control.{service,socket}.d "${old_rules[@]}"; do
        [[ -e $path || -L $path ]] || continue
        echo "Moving $path to $backup_directory/files."
        cp --archive --parents --remove-destination "$path" "$backup_directory/files"
        rm -r "$path"
    done
}

# Waits up to 5 s for port 80 or 443 to be "open", or for both to be "closed".
wait_for_ports() {
    local state deadline=$((SECONDS + 5))
    while ((SECONDS < deadline)); do
        state=closed
        if grep -qsE ':(0050|01BB) 0+:0000 0A ' /proc/net/tcp{,6}; then state=open; fi
        [[ $state != "$1" ]] || break
        sleep 0.01
    done
}

# The old nginx closes its listening sockets immediately, and exits after its last connection closes.
drain_old_nginx() {
    local unit
    for unit in "${nginx_units[@]}"; do
        if is_active "$unit"; then systemctl kill --kill-whom=main --signal=QUIT "$unit"; fi
    done
    # An nginx that fails to bind a port retries only after 500 ms.
    wait_for_ports closed
}

restore_old_services() {
    local active_units
    [[ -d $backup_directory ]] || die "there is no backup to restore: $backup_directory does not exist."
    stop_units "${control_units[@]}" waypost.service
    rm -f "${!sources[@]}" "$unit_directory/multi-user.target.wants/waypost.service"
    (cd "$backup_directory/files" && find . ! -type d -exec cp --archive --parents --target-directory=/ {} +)
    systemctl daemon-reload
    mapfile -t active_units <"$backup_directory/active-units"
    ((${#active_units[@]} == 0)) || systemctl restart "${active_units[@]}"
    rm -r "$backup_directory"
    echo "Restored the services that Waypost replaced."
    if [[ ${active_units[*]} == *atlas-proxy-control* && -e $config ]]; then
        waypost retire || die "move Waypost's state directory before running setup.sh again."
    fi
}

# The old daemon's files lack the changes made since the migration.
save_routes() {
    local file=/var/lib/waypost/routes-at-revert.json
    is_active waypost.service || return 0
    if env -u ATLAS_PROXY_CONTROL_URL waypost export --output "$file"; then
        echo "The routes that Waypost was serving are in $file."
    else
        echo "Reverting without an export of the routes." >&2
    fi
}

install_node() {
    # Validates the config while the old services are still running.
    [[ ! -e $config ]] || waypost configure --no-reload
    rollback_command=restore_old_services
    back_up_old_services
    install_files
    drain_old_nginx
    if [[ -e $config ]]; then
        # Ports 80 and 443 are closed until this has run, so it does not wait for the checks.
        systemctl start waypost.service
        # The checks run `nginx -t`, which could bind the ports before the starting nginx does.
        wait_for_ports open
        waypost configure
        systemctl enable --quiet --now "${control_units[@]}"
    fi
}

restore_release() {
    ln -sfn "$previous_release" "$install_directory/current.new"
    mv -fT "$install_directory/current.new" "$install_directory/current"
    echo "The previous release remains active."
}

upgrade_node() {
    [[ ! -e $config ]] || waypost configure
    # nginx now runs the new release, so a later failure must not roll back the symlink.
    rollback_command=:
    install_files
}

remove_old_releases() {
    local release current
    current=$(readlink "$install_directory/current")
    [[ $current != "$previous_release" ]] || return 0
    for release in "$install_directory"/releases/*; do
        [[ $release == "$install_directory/$current" || $release == "$install_directory/$previous_release" ]] ||
            grep -qsF "$release" /etc/waypost/nginx/nginx.conf || rm -r "$release"
    done
}

[[ $* == "" || $* == --revert ]] || die "usage: setup.sh [--revert]"
((EUID == 0)) || die "run this as root."
[[ -d /run/systemd/system ]] || die "this needs systemd. Without it, use install.sh."
exec 9>/run/waypost-setup.lock
flock 9
# A dropped SSH connection must not interrupt the script.
trap '' HUP PIPE

if [[ $* == --revert ]]; then
    [[ ! -d $backup_directory ]] || save_routes
    restore_old_services
    exit
fi
if grep -qs '^[[:space:]]*own_nginx_conf' "$config"; then
    die "this node has its own nginx.conf: run install.sh and then 'waypost configure' instead."
fi

previous_release=$(readlink "$install_directory/current" || true)
rollback_command=${previous_release:+restore_release}
trap '$rollback_command' EXIT
trap 'exit 1' INT TERM
env -u DESTDIR -u PREFIX bash "$script_directory/install.sh"
prepare_machine
if [[ -e $unit_directory/waypost.service ]]; then upgrade_node; else install_node; fi
rollback_command=:
remove_old_releases
[[ -e $config ]] || echo "Waypost starts once it has a config: from Atlas, or from 'waypost init'."
