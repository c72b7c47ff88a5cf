//! Clients of the machine's own ports 80, 443 and 9000.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use reqwest::blocking::{Client, ClientBuilder, RequestBuilder};
use waypost_e2e::{Origin, Response, TIMEOUT};

static HTTP_CLIENT: LazyLock<Client> =
    LazyLock::new(|| create_client_builder(None).build().unwrap());

/// Each request gets a new connection.
fn create_client_builder(trusted_pem: Option<&str>) -> ClientBuilder {
    let trusted = trusted_pem.map(|pem| reqwest::Certificate::from_pem(pem.as_bytes()).unwrap());
    Client::builder()
        .tls_certs_only(trusted)
        .pool_max_idle_per_host(0)
        .timeout(TIMEOUT)
}

pub fn build_api_request(method: &str, path: &str) -> RequestBuilder {
    HTTP_CLIENT.request(
        method.parse().unwrap(),
        format!("http://127.0.0.1:9000{path}"),
    )
}

pub fn fetch_http(host: &str, path: &str) -> Response {
    Response::fetch(
        HTTP_CLIENT
            .get(format!("http://127.0.0.1{path}"))
            .header("Host", host),
    )
}

pub fn fetch_https(host: &str, trusted_pem: &str) -> Response {
    let client =
        create_client_builder(Some(trusted_pem)).resolve(host, ([127, 0, 0, 1], 443).into());
    Response::fetch(client.build().unwrap().get(format!("https://{host}/")))
}

/// Repeats `request` from before `work` until after it, and returns every response.
pub fn repeat_request_during(
    request: impl Fn() -> Response + Sync,
    work: impl FnOnce(),
) -> Vec<Response> {
    let (done, mut responses) = (AtomicBool::new(false), vec![request()]);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                responses.push(request());
            }
        });
        let outcome = catch_unwind(AssertUnwindSafe(work));
        done.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    });
    responses.push(request());
    responses
}

/// Starts an origin that also accepts WebSocket upgrades, and then echoes each line.
pub fn start_origin() -> Origin {
    Origin::serve("shop", "127.0.0.1:0", None, |request, connection| {
        if request.header("upgrade").is_empty() {
            return connection.echo(request);
        }
        connection.send("HTTP/1.1 101 -\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n")?;
        loop {
            let mut line = String::new();
            if connection.reader().read_line(&mut line)? == 0 {
                return Ok(());
            }
            connection.send(line)?;
        }
    })
}

/// An upgraded connection through port 80 to an origin from [`start_origin`].
pub struct WebSocket(BufReader<TcpStream>);

impl WebSocket {
    pub fn open(host: &str) -> Self {
        let stream = TcpStream::connect("127.0.0.1:80").unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut socket = Self(BufReader::new(stream));
        let upgrade = "Upgrade: websocket\r\nConnection: upgrade";
        let status = socket.exchange(&format!(
            "GET / HTTP/1.1\r\nHost: {host}\r\n{upgrade}\r\n\r\n"
        ));
        assert!(status.contains(" 101 "), "{status}");
        while socket.exchange("").len() > "\r\n".len() {}
        socket
    }

    fn exchange(&mut self, text: &str) -> String {
        let mut line = String::new();
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
        self.0.read_line(&mut line).unwrap();
        line
    }

    #[track_caller]
    pub fn assert_open(&mut self) {
        assert_eq!(self.exchange("still there?\n"), "still there?\n");
    }
}
