//! A mock HTTP/1.1 origin on loopback, whose response bytes a test controls.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Request {
    pub method: String,
    pub target: String,
    /// Names are in lower case, and repeated headers are joined.
    pub headers: BTreeMap<String, String>,
    /// The index of the connection among those that this origin accepted, from 0.
    pub connection: usize,
    pub tls_name: Option<String>,
}

trait Duplex: Read + Write + Send {}

impl<T: Read + Write + Send> Duplex for T {}

/// The stream on which a handler reads the body and writes the response. A handler error closes it.
pub struct Connection {
    stream: BufReader<Box<dyn Duplex>>,
    origin: String,
}

type Handler = dyn Fn(&Request, &mut Connection) -> io::Result<()> + Send + Sync;

/// Dropping it closes the listener and all open connections.
pub struct Origin {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    accept_thread: Option<JoinHandle<()>>,
}

struct Shared {
    name: String,
    handler: Box<Handler>,
    tls: Option<Arc<ServerConfig>>,
    requests: Mutex<Vec<Request>>,
    /// `None` once stopped.
    open: Mutex<Option<BTreeMap<usize, TcpStream>>>,
}

impl Request {
    /// Returns an empty string if the header is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

impl Connection {
    pub fn reader(&mut self) -> &mut impl BufRead {
        &mut self.stream
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.stream.get_mut().write_all(bytes.as_ref())?;
        self.stream.get_mut().flush()
    }

    /// Copies the request body, chunked or not, to `sink`, and returns its length.
    pub fn read_body(&mut self, request: &Request, sink: &mut impl Write) -> io::Result<u64> {
        if request.header("transfer-encoding") != "chunked" {
            return io::copy(
                &mut (&mut self.stream).take(request.header("content-length").parse().unwrap_or(0)),
                sink,
            );
        }
        let (mut total, mut line) = (0, String::new());
        loop {
            line.clear();
            self.stream.read_line(&mut line)?;
            let size = u64::from_str_radix(line.trim(), 16).map_err(io::Error::other)?;
            total += io::copy(&mut (&mut self.stream).take(size), sink)?;
            self.stream.read_line(&mut line)?;
            if size == 0 {
                return Ok(total);
            }
        }
    }

    /// Sends a response with the origin's name in `X-Origin`.
    pub fn respond(
        &mut self,
        request: &Request,
        status: u16,
        headers: &[(&str, &str)],
        body: &str,
    ) -> io::Result<()> {
        let headers: String = headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        let head = format!(
            "HTTP/1.1 {status} -\r\nX-Origin: {}\r\nContent-Length: {}\r\n{headers}",
            self.origin,
            body.len()
        );
        self.send(format!(
            "{head}\r\n{}",
            if request.method == "HEAD" { "" } else { body }
        ))
    }

    /// Responds with 200 and the request as JSON, plus `body_bytes`.
    pub fn echo(&mut self, request: &Request) -> io::Result<()> {
        let mut echo = serde_json::to_value(request)?;
        echo["body_bytes"] = self.read_body(request, &mut io::sink())?.into();
        self.respond(request, 200, &[], &echo.to_string())
    }
}

impl Origin {
    /// Starts an origin on an ephemeral port that echoes each request.
    pub fn start(name: &str) -> Self {
        Self::start_at(name, "127.0.0.1:0")
    }

    pub fn start_at(name: &str, address: impl ToSocketAddrs) -> Self {
        Self::serve(name, address, None, |request, connection| {
            connection.echo(request)
        })
    }

    pub fn serve(
        name: &str,
        address: impl ToSocketAddrs,
        tls: Option<Arc<ServerConfig>>,
        handler: impl Fn(&Request, &mut Connection) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let address = listener.local_addr().unwrap();
        let (requests, open) = (Mutex::default(), Mutex::new(Some(BTreeMap::new())));
        let shared = Arc::new(Shared {
            name: name.into(),
            handler: Box::new(handler),
            tls,
            requests,
            open,
        });
        let thread_shared = shared.clone();
        let accept_thread = thread::spawn(move || {
            for (connection_index, stream) in listener.incoming().flatten().enumerate() {
                match thread_shared.open.lock().unwrap().as_mut() {
                    Some(open) => open.insert(connection_index, stream.try_clone().unwrap()),
                    None => return,
                };
                let thread_shared = thread_shared.clone();
                thread::spawn(move || {
                    thread_shared
                        .serve_connection(connection_index, stream)
                        .ok();
                    thread_shared
                        .open
                        .lock()
                        .unwrap()
                        .as_mut()
                        .map(|open| open.remove(&connection_index));
                });
            }
        });
        Self {
            address,
            shared,
            accept_thread: Some(accept_thread),
        }
    }

    /// Returns every request received so far, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }
}

impl Shared {
    fn serve_connection(&self, connection_index: usize, mut stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut tls_name = None;
        let stream: Box<dyn Duplex> = match &self.tls {
            None => Box::new(stream),
            Some(config) => {
                let mut session =
                    ServerConnection::new(config.clone()).map_err(io::Error::other)?;
                session.complete_io(&mut stream)?;
                tls_name = session.server_name().map(str::to_owned);
                Box::new(StreamOwned::new(session, stream))
            }
        };
        let mut connection = Connection {
            stream: BufReader::new(stream),
            origin: self.name.clone(),
        };
        loop {
            let request = Request {
                connection: connection_index,
                tls_name: tls_name.clone(),
                ..read_head(&mut connection.stream)?
            };
            self.requests.lock().unwrap().push(request.clone());
            (self.handler)(&request, &mut connection)?;
            if request.header("connection") == "close" {
                return Ok(());
            }
        }
    }
}

fn read_head(stream: &mut impl BufRead) -> io::Result<Request> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if stream.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(&head).map_err(io::Error::other)?;
    let mut request = Request {
        method: parsed.method.unwrap().into(),
        target: parsed.path.unwrap().into(),
        ..Request::default()
    };
    for header in parsed.headers {
        let value = String::from_utf8_lossy(header.value);
        let entry = request.headers.entry(header.name.to_ascii_lowercase());
        entry
            .and_modify(|earlier| *earlier = format!("{earlier}, {value}"))
            .or_insert(value.into());
    }
    Ok(request)
}

impl Drop for Origin {
    fn drop(&mut self) {
        let open = self.shared.open.lock().unwrap().take();
        // Wakes the accept thread, which then closes the listener.
        TcpStream::connect(self.address).ok();
        self.accept_thread.take().map(JoinHandle::join);
        open.into_iter()
            .flatten()
            .for_each(|(_, stream)| drop(stream.shutdown(Shutdown::Both)));
    }
}
