//! A node with one site, and raw connections to it.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::sync::Arc;

use ppp::v2;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::Value;
use waypost_e2e::{
    Cluster, Connection, Node, Origin, Request, TIMEOUT, process, wait_for, wait_until,
};

pub const SHOP_HOST: &str = "shop.waypost.localhost";
pub const DOMAIN: &str = "customer.test";
pub const IPV4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub const IPV6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

pub trait TestStream: Read + Write {
    fn send(&mut self, bytes: impl AsRef<[u8]>)
    where
        Self: Sized,
    {
        self.write_all(bytes.as_ref()).unwrap();
        self.flush().unwrap();
    }

    /// Reads up to and including `end`, and no further.
    fn read_through(&mut self, end: &str) -> String {
        let (mut bytes, mut byte) = (Vec::new(), [0]);
        while !bytes.ends_with(end.as_bytes()) {
            if let Err(error) = self.read_exact(&mut byte) {
                panic!("{error} before {end:?}, after {}", bytes.escape_ascii());
            }
            bytes.push(byte[0]);
        }
        String::from_utf8_lossy(&bytes).into()
    }

    fn expect(&mut self, expected: &[u8]) {
        let mut bytes = vec![0; expected.len()];
        self.read_exact(&mut bytes).unwrap();
        assert!(bytes == expected, "got {}", bytes.escape_ascii());
    }

    /// Reads until the peer closes or resets the connection.
    fn read_remaining(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Err(error) = self.read_to_end(&mut bytes) {
            assert_ne!(
                error.kind(),
                io::ErrorKind::WouldBlock,
                "the connection stayed open"
            );
        }
        bytes
    }
}

impl<T: Read + Write + ?Sized> TestStream for T {}

/// Starts one node that routes [`SHOP_HOST`] to an origin that runs `handler`.
pub fn start_site(
    handler: impl Fn(&Request, &mut Connection) -> io::Result<()> + Send + Sync + 'static,
) -> (Cluster, Origin) {
    let cluster = Cluster::with_workers(1, 1);
    let origin = Origin::serve("shop", (IPV4, cluster.allocate_port()), None, handler);
    cluster.nodes[0]
        .set_site("shop", origin.address)
        .expect(200);
    (cluster, origin)
}

pub fn start_echo_site() -> (Cluster, Origin) {
    start_site(|request, connection| connection.echo(request))
}

/// Uses `port` as every origin's default HTTP port, since only root can listen on port 80.
pub fn set_origin_http_port(node: &Node, port: u16) {
    node.set_config_value("waypost", "origin_http_port", port);
    node.reload();
}

/// Reloads, and waits until the old workers have drained and exited.
pub fn replace_workers(node: &Node) {
    let old = node.list_worker_pids();
    node.reload();
    wait_until("the old workers to exit", || {
        !old.iter().any(|&pid| process::is_alive(pid))
    });
}

pub fn connect(ip: IpAddr, port: u16) -> TcpStream {
    let stream = TcpStream::connect((ip, port)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub fn build_tls_config(
    cluster: &Cluster,
    version: &'static rustls::SupportedProtocolVersion,
) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_file(&cluster.ca_file).unwrap())
        .unwrap();
    let builder = ClientConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[version])
        .unwrap();
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}

pub fn connect_tls(node: &Node, config: Arc<ClientConfig>, name: &str) -> TlsStream {
    let session = ClientConnection::new(config, name.to_owned().try_into().unwrap());
    StreamOwned::new(session.unwrap(), connect(IPV4, node.https_port))
}

/// Returns a plain connection and a TLS connection for [`SHOP_HOST`].
pub fn connect_with_both_schemes(cluster: &Cluster) -> [Box<dyn TestStream>; 2] {
    let (node, config) = (
        &cluster.nodes[0],
        build_tls_config(cluster, &rustls::version::TLS13),
    );
    [
        Box::new(connect(IPV4, node.http_port)),
        Box::new(connect_tls(node, config, SHOP_HOST)),
    ]
}

pub fn format_get_request(host: &str, target: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n")
}

pub fn read_access_log(node: &Node) -> Vec<Value> {
    let text = fs::read_to_string(&node.access_log).unwrap();
    let complete_lines = text
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    complete_lines
        .map(|line| serde_json::from_str(line).expect(line))
        .collect()
}

/// Polls, because nginx writes the line after it has sent the response.
pub fn wait_for_access_log_line(node: &Node, path: &str) -> Value {
    wait_for("a line in the access log", || {
        let matches_path = |line: &Value| line["request"].as_str().unwrap().contains(path);
        read_access_log(node).into_iter().find(matches_path)
    })
}

/// Accepts a relayed connection on a non-blocking listener, and reads its PROXY v2 header.
pub fn accept_relayed(origin: &TcpListener) -> (TcpStream, v2::Addresses) {
    let (mut stream, _) = wait_for("a relayed connection", || origin.accept().ok());
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut bytes = vec![0; 16];
    stream.read_exact(&mut bytes).unwrap();
    let length = u16::from_be_bytes([bytes[14], bytes[15]]);
    (&stream)
        .take(length.into())
        .read_to_end(&mut bytes)
        .unwrap();
    let header = v2::Header::try_from(&bytes[..]).unwrap();
    assert_eq!(header.command, v2::Command::Proxy);
    (stream, header.addresses)
}
