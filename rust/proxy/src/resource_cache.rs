//! The resources that this thread has parsed from shared memory, and the evaluation of a route's rules.

use std::rc::Rc;
use std::sync::Arc;

use rapidhash::RapidHashMap;
use waypost_model::resource::{Collection, PageSet};
use waypost_model::state::RESOURCES_MAX;
use waypost_platform::threads;
use waypost_shm::entries::get_document;
use waypost_shm::{ControlBlock, Document, Reader, Route, TableId, View};

use crate::balancer::Pool;
use crate::request::variables::URI;
use crate::request::{Request, decode_request_path};
use crate::router::{ResourceRoute, RouteError};
use crate::rules::{CompiledRules, RuleSettings};

pub struct ResourceCache {
    local_cache: Reader,
    pools: ParsedResources<Pool>,
    applications: ParsedResources<CompiledRules>,
    page_sets: ParsedResources<PageSet>,
}

/// By name, each with the digest of its source document.
struct ParsedResources<T>(RapidHashMap<Box<[u8]>, (u64, Rc<T>)>);

/// What a route and its rules select for one request.
pub struct RouteDecision {
    pub pool: Rc<Pool>,
    pub settings: RuleSettings,
    pub page_set: Option<Rc<str>>,
    /// The last generation that changed the route, its rules or its connector's content, or purged its host.
    pub cache_version: u64,
}

impl<T> ParsedResources<T> {
    fn new() -> Self {
        Self(RapidHashMap::default())
    }

    #[inline]
    fn get_or_parse(
        &mut self,
        name: &[u8],
        source: Document<'_>,
        parse: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Option<Rc<T>> {
        if let Some((_, parsed)) = self
            .0
            .get(name)
            .filter(|(digest, _)| *digest == source.digest)
        {
            return Some(parsed.clone());
        }
        // Deletions are not reported here, so this is the map's only bound.
        if self.0.len() >= 2 * RESOURCES_MAX {
            self.0.clear();
        }
        let parsed = Rc::new(parse(source.bytes)?);
        self.0.insert(name.into(), (source.digest, parsed.clone()));
        Some(parsed)
    }
}

impl ResourceCache {
    pub fn new(control_block: Arc<ControlBlock>) -> Self {
        Self {
            local_cache: Reader::new(
                control_block,
                TableId::LocalCache,
                threads::drop_in_background,
            ),
            pools: ParsedResources::new(),
            applications: ParsedResources::new(),
            page_sets: ParsedResources::new(),
        }
    }

    /// DNS results and fetched pages. Reading also unmaps a segment that has been replaced.
    pub fn read_local_cache(&mut self) -> Option<View<'_>> {
        self.local_cache.view()
    }

    pub fn get_page_set(&mut self, view: View<'_>, name: &str) -> Option<Rc<PageSet>> {
        let source = get_document(view, Collection::PageSets, name.as_bytes())?;
        (self.page_sets).get_or_parse(name.as_bytes(), source, |json| {
            serde_json::from_slice(json).ok()
        })
    }

    /// The one evaluation of rules, for proxying, `explain`, `lookup` and TLS passthrough.
    #[inline]
    pub fn evaluate_rules(
        &mut self,
        route: &ResourceRoute<'_>,
        request: &impl Request,
    ) -> Result<RouteDecision, RouteError> {
        let path = decode_request_path(request.get(URI)).ok_or(RouteError::DotSegments)?;
        self.evaluate_path(route, &path)
            .ok_or(RouteError::Unavailable)
    }

    fn evaluate_path(
        &mut self,
        &ResourceRoute { view, route, .. }: &ResourceRoute<'_>,
        path: &[u8],
    ) -> Option<RouteDecision> {
        match route {
            Route::Connector(name) => Some(RouteDecision {
                pool: self.get_pool(view, name)?.0,
                settings: RuleSettings::default(),
                page_set: None,
                cache_version: 0,
            }),
            Route::Application {
                name,
                cache_version: route_version,
            } => {
                let source = get_document(view, Collection::Applications, name)?;
                let rules = self
                    .applications
                    .get_or_parse(name, source, CompiledRules::parse)?;
                let (connector, settings) = rules.match_path(path)?;
                let (pool, connector_version) = self.get_pool(view, connector.as_bytes())?;
                Some(RouteDecision {
                    pool,
                    settings,
                    page_set: rules.page_set.clone(),
                    cache_version: route_version
                        .max(source.cache_version)
                        .max(connector_version),
                })
            }
            Route::Address { .. } | Route::Unavailable => None,
        }
    }

    /// The connector's pool and cache version.
    fn get_pool(&mut self, view: View<'_>, name: &[u8]) -> Option<(Rc<Pool>, u64)> {
        let parse = |json: &[u8]| {
            Some(Pool::new(
                str::from_utf8(name).ok()?,
                serde_json::from_slice(json).ok()?,
            ))
        };
        let source = get_document(view, Collection::Connectors, name)?;
        let pool = self.pools.get_or_parse(name, source, parse)?;
        pool.refresh_addresses(&mut self.local_cache);
        Some((pool, source.cache_version))
    }
}
