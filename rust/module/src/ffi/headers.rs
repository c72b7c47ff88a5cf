//! A request's header lists. ngx_lua's own functions scan a list once for each removal, which would
//! let a long `Connection` header stall the event loop.

use std::sync::OnceLock;

use waypost_proxy::request::variables::hash_key;

use super::{NgxStr, Pool, Request};

/// nginx's proxy module forwards every listed request header, except those with certain names.
const UNFORWARDED_NAME: &[u8] = b"keep-alive";
/// More than the size of `ngx_http_headers_in_t` in any build.
const REQUEST_HEADER_WORDS_MAX: usize = 96;

/// `ngx_table_elt_t`.
#[repr(C)]
struct Header {
    /// 0 marks a response header as removed.
    hash: usize,
    name: NgxStr,
    value: NgxStr,
    lowercase_name: *const u8,
    next: *mut Header,
}

/// `ngx_list_part_t`.
#[repr(C)]
struct ListPart {
    headers: *mut Header,
    count: usize,
    next: *const ListPart,
}

/// `ngx_list_t`.
#[repr(C)]
pub(super) struct HeaderList {
    last: *const ListPart,
    first: ListPart,
    pub element_size: usize,
    pub capacity: usize,
    pub pool: *mut Pool,
}

/// # Safety
///
/// `list` is a live request's, and does not grow while the iterator is in use.
#[inline]
unsafe fn iterate_headers(list: *const HeaderList) -> impl Iterator<Item = *mut Header> {
    // SAFETY: the caller's contract. A list that nginx has not initialized is all zeros.
    unsafe {
        std::iter::successors(Some(&(*list).first), |part| part.next.as_ref())
            .flat_map(|part| (0..part.count).map(|index| part.headers.add(index)))
            .filter(|&header| (*header).hash != 0)
    }
}

impl Request {
    /// `headers_out.headers` is the next list after `headers_in.headers`. The fields between them
    /// depend on nginx's version and modules.
    fn find_response_headers(self) -> Option<*const HeaderList> {
        static OFFSET: OnceLock<Option<usize>> = OnceLock::new();
        // SAFETY: the request is live, and is far larger than the range that is read.
        unsafe {
            let start = (&raw const (*self.0).request_headers).add(1);
            let is_list = |offset: &usize| {
                let list = &*start.byte_add(*offset);
                list.pool == (*self.0).pool && list.element_size == size_of::<Header>()
            };
            let mut offsets = (0..REQUEST_HEADER_WORDS_MAX).map(|word| word * size_of::<usize>());
            Some(start.byte_add((*OFFSET.get_or_init(|| offsets.find(is_list)))?))
        }
    }
}

impl Header {
    /// # Safety
    ///
    /// It is a request header, whose lower-case name nginx always sets.
    #[inline]
    unsafe fn get_lowercase_name<'a>(&self) -> &'a [u8] {
        let name = NgxStr {
            length: self.name.length,
            bytes: self.lowercase_name,
        };
        // SAFETY: the name lasts as long as the request.
        unsafe { name.as_bytes() }
    }
}

impl Request {
    #[inline]
    pub(super) fn iterate_request_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        // SAFETY: the request is live, and its names and values last as long as it does.
        unsafe {
            iterate_headers(&raw const (*self.0).request_headers)
                .map(|header| ((*header).get_lowercase_name(), (*header).value.as_bytes()))
        }
    }

    /// They cannot be taken out of the list, because nginx keeps pointers into it.
    #[inline]
    pub(super) fn rename_request_headers(&self, mut matches: impl FnMut(&[u8]) -> bool) {
        // SAFETY: the request is live, and nginx never writes to a header's name.
        unsafe {
            for header in iterate_headers(&raw const (*self.0).request_headers) {
                if matches((*header).get_lowercase_name()) {
                    (*header).hash = const { hash_key(UNFORWARDED_NAME) };
                    (*header).name = NgxStr::new(UNFORWARDED_NAME);
                    (*header).lowercase_name = UNFORWARDED_NAME.as_ptr();
                }
            }
        }
    }

    fn get_response_list(self) -> *const HeaderList {
        self.find_response_headers()
            .expect("nginx's request has a list of response headers")
    }

    pub(super) fn iterate_response_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        // SAFETY: the request is live, and its names and values last as long as it does.
        unsafe {
            iterate_headers(self.get_response_list())
                .map(|header| ((*header).name.as_bytes(), (*header).value.as_bytes()))
        }
    }

    pub(super) fn disable_response_headers(&self, mut matches: impl FnMut(&[u8]) -> bool) {
        let list = self.get_response_list();
        // SAFETY: the request is live, and this is how nginx's own filters remove a header.
        unsafe {
            for header in iterate_headers(list).filter(|&header| matches((*header).name.as_bytes()))
            {
                (*header).hash = 0;
            }
        }
    }
}
