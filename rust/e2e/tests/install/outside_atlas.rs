//! `make install`, the release's tar, `waypost init`, and an installed `waypost dev`.

use std::fs;
use std::process::{Command, Stdio};

use waypost_e2e::process::{self, Signal};
use waypost_e2e::{get_repository_root, wait_until};

use crate::atlas::{self, CONFIG, SHOP_HOST};
use crate::clients::{fetch_https, start_origin};
use crate::machine::{self, RELEASE, run_checked, run_script};

/// Returns the password in the `output` of `waypost init`.
pub fn parse_password(output: &str) -> &str {
    let (_, rest) = output.split_once("password is:").unwrap();
    rest.split_whitespace().next().unwrap()
}

#[test]
fn make_install_stays_within_destdir() {
    let stage = tempfile::tempdir().unwrap();
    let (repository_root, stage) = (get_repository_root(), stage.path().display());
    let repository_root = repository_root.display();
    let install = format!(
        "make -C {repository_root} install DESTDIR={stage} PREFIX=/opt/w LUA_LIB_DIR=/lualib"
    );
    run_checked(&format!("{install}; {install}"));
    run_script(&format!("{stage}/opt/w/bin/waypost --version")).expect_output(0, "waypost ");
    assert_eq!(
        run_checked(&format!("ls {stage}/opt/w/lib/waypost/releases | wc -l")),
        "1"
    );
    for (link, source) in [
        ("libwaypost.so", "target/release/libwaypost.so"),
        ("resty/waypost.lua", "lua/resty/waypost.lua"),
        ("resty/waypost", "lua/resty/waypost"),
    ] {
        run_checked(&format!(
            "diff -r {stage}$(readlink {stage}/lualib/{link}) {repository_root}/{source}"
        ));
    }
}

#[test]
fn the_tar_holds_only_regular_files_under_one_directory() {
    let listing = run_checked(&format!(
        "tar -tvf $({}/.ci/dist)",
        get_repository_root().display()
    ));
    for line in listing.lines() {
        assert!(
            line.starts_with('-') && line.contains(" http-proxy/"),
            "{line}"
        );
    }
    let setup = listing
        .lines()
        .find(|line| line.ends_with(" http-proxy/nginx/setup.sh"));
    assert!(setup.unwrap().starts_with("-rwxr-xr-x"));
}

#[test]
fn init_makes_a_serving_node_and_never_overwrites_one() {
    machine::run_test(|| {
        machine::run_setup().expect(0);
        let init = "waypost init --zone blr.example.net";
        run_script(&format!(
            "{init} --certificate /missing.pem --key /missing.key"
        ))
        .expect_output(2, "/missing.pem");
        assert!(!fs::exists(CONFIG).unwrap());

        let (output, origin) = (run_checked(init), start_origin());
        atlas::route_shop(parse_password(&output), &origin).expect(200);
        let ca_pem = fs::read_to_string("/etc/atlas/waypost-ca.pem").unwrap();
        assert_eq!(fetch_https(SHOP_HOST, &ca_pem).origin(), "shop");
        assert_eq!(run_checked(&format!("stat -c %a {CONFIG}")), "600");

        run_script(init).expect_output(1, "exists already");
        assert_eq!(
            run_checked("waypost configure"),
            "Reloaded nginx. It is serving the new config."
        );
        atlas::route_shop(parse_password(&output), &origin).expect(200);
        machine::assert_clean_log();
    });
}

#[test]
fn a_node_runs_without_the_units_under_waypost_serve() {
    machine::run_test(|| {
        run_checked(&format!("{RELEASE}/nginx/install.sh"));
        let output = run_script("waypost init --zone blr.example.net").expect_output(1, "useradd");
        run_checked("useradd --system --user-group waypost");
        run_script("waypost configure").expect_output(0, "waypost serve");

        let mut nginx = Command::new("waypost").arg("serve").spawn().unwrap();
        atlas::wait_until_ready();
        run_script("waypost configure").expect_output(0, "Reloaded nginx");
        atlas::route_shop(parse_password(&output), &start_origin()).expect(200);
        process::send_signal(nginx.id() as i32, Signal::SIGTERM);
        assert!(nginx.wait().unwrap().success());
    });
}

#[test]
fn dev_runs_from_an_installed_tree_without_root() {
    machine::run_test(|| {
        run_checked(&format!("{RELEASE}/nginx/install.sh; rm -r {RELEASE}"));
        let arguments = "--reuid nobody --regid nogroup --clear-groups waypost dev --dir /tmp/dev";
        let mut dev = Command::new("setpriv");
        let mut dev = dev
            .args(arguments.split(' '))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        wait_until("a ready cluster", || {
            assert_eq!(dev.try_wait().unwrap(), None);
            fs::exists("/tmp/dev/cluster.json").unwrap()
        });
        process::send_signal(dev.id() as i32, Signal::SIGTERM);
        assert!(dev.wait().unwrap().success());
    });
}
