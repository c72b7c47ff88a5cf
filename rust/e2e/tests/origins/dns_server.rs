//! A mock DNS server on loopback, with per-name replies and a default reply.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{RData, Record, RecordType};
use waypost_e2e::{Cluster, wait_until};

#[derive(Clone)]
pub enum Reply {
    Ips(Vec<IpAddr>),
    Code(ResponseCode),
    NoResponse,
    /// A CNAME to this name, which does not exist.
    DanglingAlias(&'static str),
}

struct Zone {
    a: Reply,
    aaaa: Reply,
    /// The A and AAAA replies by fully qualified name, or by `*.` and its last two labels.
    names: HashMap<String, [Reply; 2]>,
    ttl: u32,
    a_queries: usize,
}

pub struct DnsServer(Arc<Mutex<Zone>>);

pub fn reply_with_ips(texts: &[&str]) -> Reply {
    Reply::Ips(texts.iter().map(|text| text.parse().unwrap()).collect())
}

impl Zone {
    fn build_response(&mut self, packet: &[u8]) -> Option<Vec<u8>> {
        let request = Message::from_vec(packet).ok()?;
        let query = request.queries.first()?.clone();
        let mut response = Message::response(request.metadata.id, request.metadata.op_code);
        response.metadata.recursion_available = true;
        let is_a = query.query_type == RecordType::A;
        self.a_queries += usize::from(is_a);
        let wildcard = format!("*.{}", query.name.trim_to(2));
        let replies = (self.names.get(&query.name.to_string()))
            .or_else(|| self.names.get(&wildcard))
            .map_or([&self.a, &self.aaaa], <[Reply; 2]>::each_ref);
        match replies[usize::from(!is_a)] {
            Reply::NoResponse => return None,
            Reply::DanglingAlias(target) => {
                let alias = RData::CNAME(CNAME(target.parse().unwrap()));
                response.add_answer(Record::from_rdata(query.name.clone(), self.ttl, alias));
                response.metadata.response_code = ResponseCode::NXDomain;
            }
            Reply::Code(code) => response.metadata.response_code = *code,
            Reply::Ips(ips) => {
                let build_record =
                    |&ip| Record::from_rdata(query.name.clone(), self.ttl, RData::from(ip));
                response.add_answers(ips.iter().map(build_record));
            }
        }
        response.add_query(query);
        response.to_vec().ok()
    }
}

impl DnsServer {
    /// Starts a server, and configures it as the only resolver of every node.
    pub fn serve(cluster: &Cluster, a: Reply) -> Self {
        let socket = UdpSocket::bind(SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        let resolvers = format!("[\"{}\"]", socket.local_addr().unwrap());
        let server = Self::serve_socket(socket, a);
        for node in &cluster.nodes {
            node.set_config_value("waypost", "resolvers", &resolvers);
            node.reload();
        }
        cluster.wait_until_converged();
        server
    }

    pub fn serve_socket(socket: UdpSocket, a: Reply) -> Self {
        socket
            .set_read_timeout(Some(Duration::from_secs(1)))
            .unwrap();
        let (aaaa, ttl, a_queries) = (reply_with_ips(&[]), 1, 0);
        let zone = Arc::new(Mutex::new(Zone {
            a,
            aaaa,
            names: HashMap::new(),
            ttl,
            a_queries,
        }));
        let weak_zone = Arc::downgrade(&zone);
        thread::spawn(move || {
            let mut packet = [0; 1500];
            while let Some(zone) = weak_zone.upgrade() {
                if let Ok((length, peer)) = socket.recv_from(&mut packet)
                    && let Some(response) = zone.lock().unwrap().build_response(&packet[..length])
                {
                    socket.send_to(&response, peer).ok();
                }
            }
        });
        Self(zone)
    }

    pub fn set_name(&self, name: &str, a: Reply, aaaa: Reply) {
        let mut zone = self.0.lock().unwrap();
        zone.names.insert(format!("{name}."), [a, aaaa]);
    }

    pub fn set_default_replies(&self, a: Reply, aaaa: Reply) {
        let mut zone = self.0.lock().unwrap();
        (zone.a, zone.aaaa) = (a, aaaa);
    }

    pub fn fail_with(&self, reply: Reply) {
        self.set_default_replies(reply.clone(), reply);
    }

    pub fn set_ttl(&self, seconds: u32) {
        self.0.lock().unwrap().ttl = seconds;
    }

    pub fn count_a_queries(&self) -> usize {
        self.0.lock().unwrap().a_queries
    }

    pub fn wait_for_queries(&self, count: usize) {
        let before = self.count_a_queries();
        wait_until("DNS queries", || self.count_a_queries() >= before + count);
    }
}
