//! The addresses of a client's connection.

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use socket2::{SockAddr, SockAddrStorage, SockRef};

use super::{NgxStr, Pool, Request, ngx_palloc, ngx_pool_cleanup_add};

/// `ngx_connection_t`.
#[repr(C)]
pub struct Connection {
    pub(super) data: *mut c_void,
    events: [*mut c_void; 2],
    pub(super) descriptor: c_int,
    io_functions: [*mut c_void; 4],
    listener: *const Listener,
    sent_bytes: libc::off_t,
    log: *mut c_void,
    pub(super) pool: *mut Pool,
    socket_type: c_int,
    peer: Peer,
    proxy_header: *const ProxyHeader,
    /// `quic` in some builds, then `ssl`, `udp`, `local_sockaddr` and `local_socklen`.
    tail: [*const c_void; 5],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct RawAddress {
    pointer: *const libc::sockaddr,
    length: libc::socklen_t,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Peer {
    address: RawAddress,
    text: NgxStr,
}

/// `ngx_listening_t`.
#[repr(C)]
struct Listener {
    descriptor: c_int,
    address: RawAddress,
}

/// `ngx_proxy_protocol_t`.
#[repr(C)]
struct ProxyHeader {
    source_ip: NgxStr,
    destination_ip: NgxStr,
    source_port: u16,
    destination_port: u16,
}

struct SavedPeer {
    connection: *mut Connection,
    peer: Peer,
}

/// # Safety
///
/// `pool` is live, and `source` is readable for `length` bytes.
unsafe fn copy_to_pool(pool: *mut Pool, source: *const u8, length: usize) -> Option<*const u8> {
    // SAFETY: the caller's contract. The allocation is aligned to a word.
    unsafe {
        let copy = ptr::NonNull::new(ngx_palloc(pool, length).cast::<u8>())?.as_ptr();
        copy.copy_from_nonoverlapping(source, length);
        Some(copy)
    }
}

impl RawAddress {
    /// # Safety
    ///
    /// `pool` is live.
    unsafe fn allocate(pool: *mut Pool, address: SocketAddr) -> Option<Self> {
        let address = SockAddr::from(address);
        // SAFETY: the caller's contract.
        let pointer =
            unsafe { copy_to_pool(pool, address.as_ptr().cast(), address.len() as usize) }?;
        Some(Self {
            pointer: pointer.cast(),
            length: address.len(),
        })
    }

    fn read(self) -> SockAddr {
        let mut storage = SockAddrStorage::zeroed();
        let length = self.length.min(storage.size_of());
        // SAFETY: each value of this type comes from a live connection or listener.
        unsafe {
            let bytes = ptr::from_mut(&mut storage).cast::<u8>();
            bytes.copy_from_nonoverlapping(self.pointer.cast(), length as usize);
            SockAddr::new(storage, length)
        }
    }
}

impl Peer {
    /// # Safety
    ///
    /// `pool` is live.
    unsafe fn allocate(pool: *mut Pool, address: SocketAddr) -> Option<Self> {
        let text = address.ip().to_string();
        // SAFETY: the caller's contract.
        unsafe {
            Some(Self {
                address: RawAddress::allocate(pool, address)?,
                text: NgxStr {
                    length: text.len(),
                    bytes: copy_to_pool(pool, text.as_ptr(), text.len())?,
                },
            })
        }
    }
}

impl Connection {
    /// `None` on a unix socket.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.peer.address.read().as_socket()
    }

    fn read_listener_address(&self) -> Option<SockAddr> {
        // SAFETY: a listener outlives its connections. ngx_lua's own connections have none.
        unsafe { self.listener.as_ref() }.map(|listener| listener.address.read())
    }

    pub fn listener_port(&self) -> Option<u16> {
        Some(self.read_listener_address()?.as_socket()?.port())
    }

    fn has_listener_at(&self, path: &Path) -> bool {
        let address = self.read_listener_address();
        let padded = address.as_ref().and_then(SockAddr::as_pathname);
        // nginx gives the length of the whole struct, so zero bytes follow the path.
        padded.is_some_and(|padded| {
            padded
                .as_os_str()
                .as_bytes()
                .split(|&byte| byte == 0)
                .next()
                == Some(path.as_os_str().as_bytes())
        })
    }

    #[inline]
    pub fn has_proxy_header(&self) -> bool {
        !self.proxy_header.is_null()
    }

    /// The source and the destination in the connection's PROXY protocol header.
    pub fn read_proxy_header(&self) -> Option<[SocketAddr; 2]> {
        // SAFETY: nginx allocates the header and its text from the connection's pool.
        let header = unsafe { self.proxy_header.as_ref() }?;
        let parse = |text: NgxStr, port| {
            // SAFETY: as above.
            let ip: IpAddr = str::from_utf8(unsafe { text.as_bytes() })
                .ok()?
                .parse()
                .ok()?;
            Some(SocketAddr::new(ip, port))
        };
        Some([
            parse(header.source_ip, header.source_port)?,
            parse(header.destination_ip, header.destination_port)?,
        ])
    }

    /// The address that the kernel accepted the connection on, which `pass` hides.
    pub fn query_local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the descriptor is open for as long as the connection is.
        let descriptor = unsafe { BorrowedFd::borrow_raw(self.descriptor) };
        SockRef::from(&descriptor).local_addr().ok()?.as_socket()
    }

    /// That listener of Waypost's takes only TCP and starts no TLS, so each field before the local address in `tail` is null.
    fn find_local_address(&mut self) -> Option<&mut RawAddress> {
        let index = self.tail[..4].iter().position(|field| !field.is_null())?;
        // SAFETY: `local_socklen` follows `local_sockaddr`, within `tail`.
        Some(unsafe { &mut *self.tail.as_mut_ptr().add(index).cast() })
    }

    /// For a stream session that was passed to the unix listener at `listener_path`: sets both addresses
    /// for the rest of the connection, to the source and destination that `resolve` returns. It acts once.
    pub fn replace_addresses(
        &mut self,
        listener_path: &Path,
        resolve: impl FnOnce(&Self) -> Option<[SocketAddr; 2]>,
    ) -> Option<()> {
        self.has_listener_at(listener_path).then_some(())?;
        self.find_local_address()?.read().is_unix().then_some(())?;
        let [source, destination] = resolve(self)?;
        // SAFETY: the connection's pool lasts as long as it does.
        unsafe {
            self.peer = Peer::allocate(self.pool, source)?;
            let destination = RawAddress::allocate(self.pool, destination)?;
            *self.find_local_address()? = destination;
        }
        Some(())
    }
}

unsafe extern "C" fn restore_peer(saved: *mut c_void) {
    // SAFETY: `set_client_address` wrote it, and a connection outlives its requests' pools.
    unsafe {
        let saved = saved.cast::<SavedPeer>().read();
        (*saved.connection).peer = saved.peer;
    }
}

impl Request {
    /// Runs `read` on the request's connection.
    #[inline]
    pub fn with_connection<T>(self, read: impl FnOnce(&Connection) -> T) -> T {
        // SAFETY: the request is live, and so is its connection.
        read(unsafe { &*(*self.0).connection })
    }

    /// False for the requests that ngx_lua creates for timers and TLS handshakes, which have no variables.
    pub fn has_client(self) -> bool {
        self.with_connection(|connection| connection.descriptor != -1)
    }

    /// Makes `address` the client's until the request ends, as nginx's realip module does.
    pub fn set_client_address(self, address: SocketAddr) -> Option<()> {
        // SAFETY: the request is live. The cleanup runs before its pool frees the new address.
        unsafe {
            let (connection, pool) = ((*self.0).connection, (*self.0).pool);
            let client = Peer::allocate(pool, address)?;
            let cleanup = ngx_pool_cleanup_add(pool, size_of::<SavedPeer>()).as_mut()?;
            let peer = ptr::replace(&raw mut (*connection).peer, client);
            cleanup
                .data
                .cast::<SavedPeer>()
                .write(SavedPeer { connection, peer });
            cleanup.handler = Some(restore_peer);
        }
        Some(())
    }
}
