//! `setup.sh` on a machine whose nginx is too old. It has no network, so apt and curl are mocks, and
//! every package is Debian's nginx.

use std::fs;

use crate::atlas::{self, CERTIFICATE, render_config};
use crate::machine::{self, edit_file, get_master_pid, run_checked, run_script, write_file};

const SOURCE: &str = "/etc/apt/sources.list.d/openresty.list";

fn mock_package_tools(system: &str, nginx: &str, lua: &str) {
    run_checked("mv /usr/sbin/nginx /root/nginx; rm /etc/os-release");
    write_file("/etc/os-release", system);
    let apt_get = "case $* in
        *'install openresty') cp /root/nginx /usr/bin/openresty;;
        *libnginx-mod-stream*) cp /root/nginx /usr/sbin/nginx;;
        esac";
    let apt_cache = format!(
        "case $2 in nginx) version={nginx};; *) version={lua};; esac
         printf '%s:\\n  Installed: (none)\\n  Candidate: %s\\n' $2 $version"
    );
    for (path, script) in [
        ("/usr/sbin/nginx", "echo 'nginx version: nginx/1.24.0' >&2"),
        ("/usr/local/bin/curl", "echo \"$*\" >/root/fetched"),
        ("/usr/local/bin/apt-get", apt_get),
        ("/usr/local/bin/apt-cache", &apt_cache),
    ] {
        write_file(path, format!("#!/bin/sh\n{script}"));
        run_checked(&format!("chmod +x {path}"));
    }
}

#[track_caller]
fn assert_runs_on(program: &str) {
    atlas::push_config(&render_config(&CERTIFICATE)).expect(0);
    assert_eq!(
        run_checked(&format!("readlink /proc/{}/exe", get_master_pid())),
        program
    );
}

#[test]
fn openresty_is_installed_where_the_systems_nginx_is_too_old() {
    machine::run_test(|| {
        let ubuntu = "ID=ubuntu\nVERSION_CODENAME=noble\n";
        mock_package_tools(ubuntu, "1.24.0-2ubuntu7", "1:0.10.26-2");
        let failure_line = format!("[ -e {SOURCE} ] && exit 100\n");
        edit_file(
            "/usr/local/bin/apt-get",
            "case",
            &format!("{failure_line}case"),
        );
        machine::run_setup().expect_output(1, "apt cannot use");
        assert!(!fs::exists(SOURCE).unwrap());

        edit_file("/usr/local/bin/apt-get", &failure_line, "");
        machine::run_setup().expect_output(0, "Installing OpenResty");
        run_script("cat /root/fetched")
            .expect_output(0, "https://openresty.org/package/pubkey.gpg");
        run_script(&format!("cat {SOURCE}")).expect_output(0, "/ubuntu noble main");
        assert_runs_on("/usr/bin/openresty");
    });
}

#[test]
fn the_systems_nginx_is_installed_where_it_is_recent_enough() {
    machine::run_test(|| {
        let debian = "ID=debian\nVERSION_CODENAME=trixie\n";
        mock_package_tools(debian, "1.26.3-3+deb13u1", "1:0.10.28-2");
        machine::run_setup().expect(0);
        assert!(!fs::exists(SOURCE).unwrap());
        assert_runs_on("/usr/sbin/nginx");
    });
}
