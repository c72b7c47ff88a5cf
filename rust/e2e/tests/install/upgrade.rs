//! `setup.sh` on a node that already runs Waypost.

use std::fs;

use crate::atlas::{self, PASSWORD, SHOP_HOST};
use crate::clients::{WebSocket, fetch_http, repeat_request_during, start_origin};
use crate::machine::{
    self, RELEASE, edit_file, get_master_pid, hash_written_files, list_worker_pids, run_checked,
};

fn get_current_release() -> String {
    run_checked("realpath /usr/local/lib/waypost/current")
}

#[test]
fn an_upgrade_under_load_drops_no_request_and_no_connection() {
    machine::run_test(|| {
        let origin = start_origin();
        atlas::provision_node(&origin);
        let (first_master, first_release) = (get_master_pid(), get_current_release());
        let mut socket = WebSocket::open(SHOP_HOST);
        for _ in 0..2 {
            let old_release = get_current_release();
            machine::alter_library();
            let responses = repeat_request_during(
                || fetch_http(SHOP_HOST, "/"),
                || drop(machine::run_setup().expect(0)),
            );
            responses
                .into_iter()
                .for_each(|response| drop(response.expect(200)));
            assert_ne!(get_current_release(), old_release);
            let maps = fs::read_to_string(format!(
                "/proc/{}/maps",
                list_worker_pids(get_master_pid())[0]
            ))
            .unwrap();
            assert!(maps.contains(&format!("{}/libwaypost.so", get_current_release())));
            atlas::route_shop(PASSWORD, &origin).expect(200);
            socket.assert_open();
        }
        assert_eq!(get_master_pid(), first_master);
        assert!(!fs::exists(first_release).unwrap());
        machine::assert_clean_log();
    });
}

#[test]
fn a_broken_release_is_rolled_back() {
    machine::run_test(|| {
        let origin = start_origin();
        atlas::provision_node(&origin);
        let (release, files) = (get_current_release(), hash_written_files());
        let lua = format!("{RELEASE}/lua/resty/waypost.lua");
        let faults = [
            ("function _M.init_worker()", "new workers respond"),
            ("function _M.init(options)", "planted fault"),
        ];
        for (function, expected_message) in faults {
            edit_file(
                &lua,
                function,
                &format!("{function} error('planted fault')"),
            );
            machine::run_setup().expect_output(1, expected_message);
            assert_eq!(
                (get_current_release(), hash_written_files()),
                (release.clone(), files.clone())
            );
            assert_eq!(fetch_http(SHOP_HOST, "/").origin(), "shop");
            atlas::route_shop(PASSWORD, &origin).expect(200);
        }
    });
}
