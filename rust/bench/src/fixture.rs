//! Node setup, CPU pinning and generated routes.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::{Map, Value, json};
use waypost_e2e::{Node, ZONE};

use crate::load::{Load, LoadOptions};

pub const HOST_COUNT: usize = 10_000;
pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// The parent domain of generated customer domains.
pub const CUSTOMER_DOMAIN: &str = "customers.test";
/// The headers that Waypost adds to the zone's HTTPS responses.
pub const SECURITY_HEADERS: [(&str, &str); 4] = [
    (
        "Strict-Transport-Security",
        "max-age=63072000; includeSubDomains; preload",
    ),
    ("X-Frame-Options", "SAMEORIGIN"),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "strict-origin-when-cross-origin"),
];

pub struct Route {
    pub host: String,
    pub origin: SocketAddr,
}

impl Route {
    /// Returns the host and its target, which is the origin's address.
    pub fn to_entry(&self) -> (&str, String) {
        (&self.host, self.origin.to_string())
    }
}

/// Appends `http` to the node's `http {}` block, and reloads the node.
pub fn extend_http_config(node: &Node, http: &str) {
    let path = node.resolve_path("nginx.conf");
    let conf = fs::read_to_string(&path).unwrap();
    fs::write(
        path,
        conf.replacen("\n}\n\nstream", &format!("\n{http}\n}}\n\nstream"), 1),
    )
    .unwrap();
    node.reload();
}

/// Pins `thread` to the CPU at `core_index` in this process's affinity mask.
pub fn pin_thread(thread: i32, core_index: usize) {
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let processors: Vec<_> = (0..CpuSet::count())
        .filter(|&n| allowed.is_set(n).unwrap())
        .collect();
    let mut set = CpuSet::new();
    set.set(processors[core_index % processors.len()]).unwrap();
    match sched_setaffinity(Pid::from_raw(thread), &set) {
        // The thread has exited.
        Err(Errno::ESRCH) => {}
        result => result.unwrap(),
    }
}

pub fn pin_process(pid: i32, core_index: usize) {
    for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
        pin_thread(
            thread.file_name().to_string_lossy().parse().unwrap(),
            core_index,
        );
    }
}

/// Returns the CPU time of the threads of `pid` whose names start with `name`.
pub fn read_thread_cpu_us(pid: i32, name: &str) -> f64 {
    let nanoseconds = |thread: fs::DirEntry| {
        let read = |file| fs::read_to_string(thread.path().join(file)).ok();
        read("comm").filter(|thread_name| thread_name.starts_with(name))?;
        read("schedstat")?.split(' ').next()?.parse::<f64>().ok()
    };
    fs::read_dir(format!("/proc/{pid}/task"))
        .unwrap()
        .flatten()
        .filter_map(nanoseconds)
        .sum::<f64>()
        / 1e3
}

pub fn read_process_cpu_us(pid: i32) -> f64 {
    read_thread_cpu_us(pid, "")
}

pub fn generate_loopback_ips(count: usize) -> Vec<IpAddr> {
    let ip = |n| [127, 0, (2 + n / 250) as u8, (1 + n % 250) as u8].into();
    (0..count).map(ip).collect()
}

/// Generates `count` routes, with hosts from `name` and origins distributed over `ips`.
pub fn generate_routes(
    count: usize,
    ips: &[IpAddr],
    port: u16,
    name: impl Fn(usize) -> String,
) -> Vec<Route> {
    let route = |n| Route {
        host: name(n),
        origin: SocketAddr::new(ips[n % ips.len()], port),
    };
    (0..count).map(route).collect()
}

/// Replaces both maps with these hosts and their targets.
pub fn put_routes<'a>(node: &Node, routes: impl Iterator<Item = (&'a str, String)>) {
    let (mut sites, mut domains, zone) = (Map::new(), Map::new(), format!(".{ZONE}"));
    for (host, target) in routes {
        match host.strip_suffix(&zone) {
            Some(label) => sites.insert(label.into(), target.into()),
            None => domains.insert(host.into(), target.into()),
        };
    }
    for (path, map) in [("/v1/sites", sites), ("/v1/domains", domains)] {
        node.call_api("PUT", path, map.into()).expect(200);
    }
}

/// Sends each of `requests` to the node's API once, over concurrent connections.
pub fn send_api_requests(node: &Node, requests: &[String]) {
    let load = Load {
        port: node.control_port,
        requests,
        connections: 32,
        duration: Duration::ZERO,
    };
    load.send_each_once(&LoadOptions::default());
}

/// Generates `count` sites with distinct addresses, as if each ran on a separate machine.
pub fn generate_sites(count: usize, salt: u16) -> impl Iterator<Item = (String, Ipv6Addr)> {
    (0..count).map(move |n| {
        (
            generate_label(n),
            Ipv6Addr::new(
                0xfdaa,
                0x2a,
                salt,
                (n / 50) as u16,
                0,
                0,
                0,
                (n % 50) as u16,
            ),
        )
    })
}

pub fn to_json(sites: impl Iterator<Item = (String, Ipv6Addr)>) -> Value {
    sites.map(|(label, ip)| (label, json!(ip))).collect()
}

/// Generates a deterministic pseudorandom site label of typical length.
pub fn generate_label(number: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(number as u64);
    let word: String = (0..rng.usize(3..10)).map(|_| rng.lowercase()).collect();
    format!("{word}{number}")
}

pub fn generate_site_host(number: usize) -> String {
    waypost_e2e::format_site_host(&generate_label(number))
}

pub fn generate_domain(number: usize) -> String {
    format!("{}.{CUSTOMER_DOMAIN}", generate_label(number))
}
