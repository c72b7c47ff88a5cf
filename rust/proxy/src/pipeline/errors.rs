//! Responses that the proxy generates: a stored object, a tenant's error page, or a built-in one.

use std::borrow::Cow;
use std::rc::Rc;

use waypost_config::pages;
use waypost_model::resource::{
    Collection, Connector, Object, Page, PageSet, resolve_served_object,
};
use waypost_nginx_config::Location;
use waypost_shm::View;
use waypost_shm::entries::{LocalCacheKey, get_document};

use waypost_shm::metrics::Total;

use super::{Proxy, RequestState, direct, is_cache_location};
use crate::request::{LastAttempt, Request, RequestId, RequestInfo};
use crate::router::Router;

const HTML: &[u8] = b"text/html; charset=utf-8";

/// A header's name and value.
type HeaderField<'a> = (Cow<'a, [u8]>, Cow<'a, [u8]>);

/// Changes to a response, which Lua applies as they are.
#[derive(Default)]
pub struct ResponseEdit<'a> {
    pub status: Option<u16>,
    /// Applied in order. An empty value removes the header.
    pub headers: Vec<HeaderField<'a>>,
    pub body: Option<&'a [u8]>,
    pub is_error_page: bool,
}

pub enum ErrorAction<'a> {
    Retry(Location),
    Send(ResponseEdit<'a>),
}

/// A generated response.
pub(super) struct LocalResponse<'a> {
    pub status: u16,
    pub content_type: Cow<'a, [u8]>,
    pub body: &'a [u8],
    pub is_error_page: bool,
}

impl<'a> ResponseEdit<'a> {
    pub(super) fn set_header(&mut self, name: &'static str, value: impl Into<Cow<'a, [u8]>>) {
        self.headers.push((name.as_bytes().into(), value.into()));
    }

    pub(super) fn set_content(&mut self, response: LocalResponse<'a>) {
        (self.status, self.body) = (Some(response.status), Some(response.body));
        self.is_error_page = response.is_error_page;
        self.set_header("Content-Type", response.content_type);
        self.set_header(
            "Content-Length",
            response.body.len().to_string().into_bytes(),
        );
        if response.is_error_page {
            self.set_header("Cache-Control", b"no-store");
        }
    }

    pub fn from_built_in_page(page: &'a pages::Page) -> Self {
        LocalResponse::from_built_in_page(page.status, page).into()
    }
}

impl<'a> From<LocalResponse<'a>> for ResponseEdit<'a> {
    fn from(response: LocalResponse<'a>) -> Self {
        let mut edit = Self::default();
        if response.status == 405 {
            edit.set_header("Allow", b"GET, HEAD");
        }
        edit.set_content(response);
        edit
    }
}

impl<'a> LocalResponse<'a> {
    fn from_object(status: u16, object: &'a [u8], is_error_page: bool) -> Option<Self> {
        let (content_type, body) = Object::split(object)?;
        Some(Self {
            status,
            content_type: content_type.into(),
            body,
            is_error_page,
        })
    }

    fn from_built_in_page(status: u16, page: &'a pages::Page) -> Self {
        Self {
            status,
            content_type: HTML.into(),
            body: &page.body,
            is_error_page: true,
        }
    }
}

fn find_object<'a>(view: View<'a>, name: Option<String>) -> Option<&'a [u8]> {
    get_document(view, Collection::Objects, name?.as_bytes()).map(|object| object.bytes)
}

fn find_stored_page<'a>(view: View<'a>, page: &Page) -> Option<&'a [u8]> {
    let connector = get_document(view, Collection::Connectors, page.connector.as_bytes())?;
    let connector: Connector = serde_json::from_slice(connector.bytes).ok()?;
    find_object(
        view,
        resolve_served_object(&page.connector, &connector, page.uri.as_bytes()),
    )
}

impl Proxy {
    pub(super) fn find_page_set(
        &mut self,
        view: Option<View<'_>>,
        request_id: RequestId,
    ) -> Option<Rc<PageSet>> {
        let name = self.contexts.get(&request_id)?.page_set.as_ref()?;
        self.resources.get_page_set(view?, name)
    }

    /// The error page for `status`. An error that the proxy generated always has one, and an origin's
    /// only if the request's page set replaces it.
    pub(super) fn find_error_page<'a>(
        &'a mut self,
        view: Option<View<'a>>,
        request_id: RequestId,
        status: u16,
        is_proxy_error: bool,
    ) -> Option<LocalResponse<'a>> {
        let page_set = self.find_page_set(view, request_id);
        let page_set = page_set
            .as_ref()
            .filter(|page_set| is_proxy_error || page_set.replace_origin_errors);
        let page = page_set.and_then(|page_set| page_set.find_page(status));
        let find_built_in = |status| self.pages.iter().rfind(|page| page.status == status);
        let built_in = find_built_in(status)
            .or_else(|| find_built_in(500))
            .filter(|_| is_proxy_error || page.is_some());
        let sent_status = page
            .and_then(|page| page.custom_status_code)
            .unwrap_or(status);
        let local_cache = self.resources.read_local_cache();
        let object = page.and_then(|page| {
            let find_fetched = || local_cache?.get(LocalCacheKey::from_page(page).key());
            find_stored_page(view?, page).or_else(find_fetched)
        });
        object
            .and_then(|object| LocalResponse::from_object(sent_status, object, true))
            .or_else(|| Some(LocalResponse::from_built_in_page(sent_status, built_in?)))
    }

    /// For a request whose attempts nginx has ended, or that needs no origin.
    pub fn handle_upstream_error<'a>(
        &'a mut self,
        router: &'a mut Router,
        request: &impl Request,
        state: &RequestState,
    ) -> Option<ErrorAction<'a>> {
        let send = |response: Option<LocalResponse<'a>>| Some(ErrorAction::Send(response?.into()));
        self.finish_attempt(request);
        let (view, id, status) = (
            router.view(),
            request.id(),
            LastAttempt::read(request).status,
        );
        if state.is_rejected {
            if let Some(context) = self.contexts.get_mut(&id) {
                context.is_proxy_error = true;
            }
            return send(self.find_error_page(view, id, 503, true));
        }
        let Some(context) = self.contexts.get_mut(&id) else {
            if direct::should_repeat(request) {
                return Some(ErrorAction::Retry(Location::Reroute));
            }
            return send(self.find_error_page(None, id, status, true));
        };
        let (pool, info) = (context.retry.pool.clone(), RequestInfo::read(request));
        if pool.is_storage() {
            let name = resolve_served_object(&pool.name, &pool.connector, info.uri);
            return send(match view.and_then(|view| find_object(view, name)) {
                Some(object) if info.is_get_or_head() => {
                    LocalResponse::from_object(200, object, false)
                }
                Some(_) => self.find_error_page(view, id, 405, true),
                None => self.find_error_page(view, id, 404, true),
            });
        }
        // nginx gets an extra try only when there is another origin, so a repeat starts from here.
        let uses_origin = !is_cache_location(context.location);
        if uses_origin
            && context.location != Location::LocalResponse
            && context.retry.is_replayable
            && context.retry.has_next(&self.origins)
        {
            return Some(ErrorAction::Retry(context.location));
        }
        context.is_proxy_error = true;
        let is_full = uses_origin && context.retry.is_rejected_by_limit();
        if is_full {
            self.origins.metrics.add(Total::RejectedForLimit, 1);
        }
        let status = if is_full || pool.is_drained() {
            503
        } else {
            status
        };
        send(self.find_error_page(view, id, status, true))
    }
}
