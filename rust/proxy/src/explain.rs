//! Runs a GET through the router, the rules and the balancer, and lists each decision. It contacts no
//! origin, and changes no counter and no origin's health.

use std::rc::Rc;
use std::sync::Arc;

use waypost_api_types::explain::{Decision, Explanation, Handling};
use waypost_config::Config;
use waypost_model::name::MapKind;
use waypost_model::resource::{
    Address, Behavior, Cache, Collection, Method, Resource, Role, decode_path,
    resolve_served_object,
};
use waypost_model::state::State;
use waypost_shm::{ControlBlock, Route};

use super::passthrough::{TlsRoute, route_tls};
use crate::balancer::{Pool, RetryState};
use crate::request::SyntheticRequest;
use crate::resource_cache::ResourceCache;
use crate::router::{ListenerKind, ResourceRoute, RouteError, RouteTarget, Router};
use waypost_nginx_config::{ACME_CHALLENGE_PATH, PRE_AUTHORIZE_PATH};
use waypost_shm::metrics::HostKey;
use waypost_shm::origins::Origins;

pub struct ExplainedUrl {
    pub is_https: bool,
    /// In stored form.
    pub host: String,
    /// The path and the query.
    pub uri: String,
}

struct Explainer<'a> {
    config: &'a Config,
    origins: &'a Origins,
    state: &'a State,
    url: &'a ExplainedUrl,
    resources: ResourceCache,
    explanation: Explanation,
}

pub fn explain(
    config: &Config,
    control_block: &Arc<ControlBlock>,
    origins: &Origins,
    state: &State,
    url: &ExplainedUrl,
) -> Explanation {
    let scheme = if url.is_https { "https" } else { "http" };
    let explanation = Explanation {
        url: format!("{scheme}://{}{}", url.host, url.uri),
        node_id: config.node_id.clone(),
        generation: state.generation(),
        ..Explanation::default()
    };
    let resources = ResourceCache::new(control_block.clone());
    let mut explainer = Explainer {
        config,
        origins,
        state,
        url,
        resources,
        explanation,
    };
    explainer.explain_request(&mut Router::new(config, control_block.clone()));
    explainer.explanation
}

fn describe_address(address: &Address) -> String {
    let role = if address.server_role == Role::Primary {
        "primary"
    } else {
        "backup"
    };
    format!("{role} {}", address.address)
}

impl Explainer<'_> {
    fn add_step(&mut self, step: &'static str, result: impl ToString, why: impl ToString) {
        let (step, result, why) = (step.into(), result.to_string(), why.to_string());
        self.explanation.steps.push(Decision { step, result, why });
    }

    fn finish_with_status(&mut self, handling: Handling, status: u16, why: impl ToString) {
        (self.explanation.handling, self.explanation.status) = (handling, Some(status));
        self.add_step("answer", status, why);
    }

    fn finish_locally(&mut self, server: &str, why: &str) {
        self.explanation.handling = Handling::Own;
        self.add_step("answer", server, why);
    }

    fn explain_request(&mut self, router: &mut Router) {
        let (
            config,
            ExplainedUrl {
                is_https,
                host,
                uri,
            },
        ) = (self.config, self.url);
        let path = decode_path(uri.split('?').next().unwrap_or_default().as_bytes());
        let starts_with = |prefix: &str| {
            path.as_ref()
                .is_some_and(|path| path.starts_with(prefix.as_bytes()))
        };
        let listener = if !is_https {
            if path.as_deref() == Some(PRE_AUTHORIZE_PATH.as_bytes()) {
                return self.finish_locally("the zone's name", "every host gives it at this path");
            }
            if starts_with(ACME_CHALLENGE_PATH) {
                ListenerKind::AcmeChallenge
            } else {
                ListenerKind::Http
            }
        } else if config.local.is_external_tls_name(host.as_bytes()) {
            return self.finish_locally("your own server", "the host is in waypost.own_tls_names");
        } else if config.control_names.contains(host)
            || config.get_local_peer_name().as_ref() == Some(host)
        {
            return self.finish_locally("the API", "the host is one of this node's own names");
        } else if config.zone.strip_zone(host.as_bytes()).is_some() {
            self.add_step("TLS", "ends here", "the zone's certificate covers the host");
            ListenerKind::Zone
        } else if let Some(listener) = self.explain_tls(router) {
            listener
        } else {
            return;
        };
        self.explain_route();
        match router.route(host.as_bytes(), listener) {
            Ok(RouteTarget::Address(peer)) => self.explain_direct(format!(
                "{}:{}",
                String::from_utf8_lossy(peer.host),
                peer.port
            )),
            Ok(RouteTarget::Resource(route)) => {
                if let Err(error) = self.explain_connector(&route) {
                    self.explain_route_error(error);
                }
            }
            Err(_) if listener == ListenerKind::AcmeChallenge => self.finish_locally(
                "a file in waypost.acme_dir",
                "no origin may respond to this ACME challenge",
            ),
            Err(error) => self.explain_route_error(error),
        }
    }

    /// `None` if the connection is passed through or rejected before any request is read.
    fn explain_tls(&mut self, router: &mut Router) -> Option<ListenerKind> {
        let name = self.url.host.as_bytes();
        let tls_route = route_tls(router, &mut self.resources, name);
        if matches!(tls_route, TlsRoute::Terminate) && router.find_certificate(name).is_some() {
            self.add_step("TLS", "ends here", "the domain has a stored certificate");
            return Some(ListenerKind::Domain);
        }
        self.explain_route();
        if !matches!(tls_route, TlsRoute::Terminate) {
            self.explanation.handling = Handling::Passthrough;
            let why = "ending it takes a stored certificate and a connector; paths, the cache and pages play no part";
            self.add_step("TLS", "is passed through", why);
        }
        match tls_route {
            TlsRoute::Terminate => {
                self.add_step(
                    "TLS",
                    "ends here, under a placeholder",
                    "there is no certificate, and no origin to pass it to",
                );
                self.explain_route_error(RouteError::DomainNotConfigured);
            }
            TlsRoute::Direct(address) => address
                .into_iter()
                .for_each(|address| self.explain_direct(address.to_string())),
            TlsRoute::Connector(pool) => {
                self.add_step("connector", &pool.name, "it takes the path /");
                self.explain_origin_order(&pool, true);
            }
        }
        None
    }

    fn explain_route(&mut self) {
        let zone = &self.config.zone;
        let (kind, name) = zone.resolve_route(&self.url.host);
        if kind == MapKind::Sites && zone.auto_proxy.decode(name.as_bytes()).is_some() {
            return self.add_step("route", "auto-proxy", "the name encodes an address");
        }
        let target = self.state.routes(kind).get(name).unwrap_or("none");
        let not = if kind == MapKind::Sites { "" } else { "not " };
        let why = format!("the host is {not}below the zone {}", zone.name());
        self.add_step("route", format!("{} {name} -> {target}", kind.noun()), why);
    }

    fn explain_route_error(&mut self, error: RouteError) {
        let (status, why) = match error {
            RouteError::SiteNotFound => {
                (404, "there is no such site; `waypost sites set` makes one")
            }
            RouteError::DomainNotConfigured => (
                404,
                "the domain is not configured; `waypost domains set` gives it an origin",
            ),
            RouteError::Unavailable => (503, "the site is switched off"),
            RouteError::NotLoaded => (503, "this node has no routes yet"),
            RouteError::Misdirected => (421, "the host is not the TLS name"),
            RouteError::DotSegments => (400, "the path has a dot segment"),
            RouteError::Loop => (508, "the route leads back to the proxy"),
        };
        self.finish_with_status(Handling::Refusal, status, why);
    }

    fn explain_direct(&mut self, origin: String) {
        self.add_step(
            "origin",
            &origin,
            "a direct address has no failover and no cache",
        );
        self.explanation.origins.push(origin);
    }

    fn explain_connector(&mut self, route: &ResourceRoute<'_>) -> Result<(), RouteError> {
        let request = SyntheticRequest {
            uri: self.url.uri.as_bytes(),
        };
        let decision = self.resources.evaluate_rules(route, &request)?;
        let pool = &decision.pool;
        self.explanation.connector_rule = decision.settings.connector_rule;
        self.explanation.cache_rule = decision.settings.cache_rule;
        self.explain_rule(route.route, self.explanation.connector_rule, "a connector");
        let source = if decision.settings.connector_rule.is_some() {
            "that rule"
        } else {
            "the route"
        };
        self.add_step("connector", &pool.name, format!("{source} names it"));
        if pool.is_storage() {
            let name = resolve_served_object(&pool.name, &pool.connector, self.url.uri.as_bytes())
                .unwrap_or_default();
            let is_stored = self
                .state
                .resources()
                .get(Collection::Objects, &name)
                .is_some();
            let (status, not) = if is_stored { (200, "") } else { (404, "not ") };
            self.finish_with_status(
                Handling::Storage,
                status,
                format!("the object {name} is {not}stored"),
            );
            return Ok(());
        }
        self.explain_rule(route.route, self.explanation.cache_rule, "the cache");
        self.explain_cache(decision.settings.cache);
        if let Some(name) = &decision.page_set {
            self.add_step("page set", name, "it replaces the errors that it lists");
        }
        self.explain_origin_order(pool, pool.connector.uses_tls(self.url.is_https));
        if self.explanation.origins.is_empty() {
            let (status, why) = match pool.is_drained() {
                true => (
                    503,
                    "every address is drained; `waypost connectors undrain` brings one back",
                ),
                false
                    if pool
                        .connector
                        .addresses
                        .iter()
                        .any(|address| pool.is_resolved(address)) =>
                {
                    (503, "every address that is up is at max_open_requests")
                }
                false => (502, "DNS has given no address for any origin"),
            };
            let page_set = decision
                .page_set
                .and_then(|name| self.resources.get_page_set(route.view, &name));
            let custom = page_set.and_then(|set| set.find_page(status)?.custom_status_code);
            let unless = if decision.settings.cache.is_some() {
                "unless the cache has an entry, since "
            } else {
                ""
            };
            self.finish_with_status(
                Handling::Refusal,
                custom.unwrap_or(status),
                format!("{unless}{why}"),
            );
        }
        Ok(())
    }

    fn explain_rule(&mut self, route: Route<'_>, index: Option<usize>, sets: &str) {
        if let (Route::Application { name, .. }, Some(index)) = (route, index)
            && let Some(stored) = self
                .state
                .resources()
                .get(Collection::Applications, &String::from_utf8_lossy(name))
            && let Resource::Application(application) = &stored.resource
            && let Some(rule) = application.rules.get(index)
        {
            let why = format!("it is the last that matches and sets {sets}");
            self.add_step("rule", format!("{index}, for {}", rule.path_prefix), why);
        }
    }

    fn explain_cache(&mut self, cache: Option<Cache>) {
        self.explanation.cache = cache;
        let why = match cache.map(|cache| cache.behavior) {
            Some(Behavior::Honor) => {
                "only responses that state a lifetime are stored, and never private ones"
            }
            Some(Behavior::Override) => {
                "whatever lifetime the origin gives; private responses are never stored"
            }
            None if self.explanation.cache_rule.is_some() => "that rule turns it off",
            None => "no rule turns it on",
        };
        let settings = cache.map(|cache| {
            let lifetime = match cache.behavior {
                Behavior::Honor => "the origin's lifetime".to_owned(),
                Behavior::Override => format!("{} s", cache.max_age),
            };
            let cookies = if cache.ignore_cookies {
                ", cookies removed"
            } else {
                ""
            };
            format!("{lifetime}, stale {} s{cookies}", cache.stale)
        });
        self.add_step("cache", settings.as_deref().unwrap_or("off"), why);
    }

    fn explain_origin_order(&mut self, pool: &Rc<Pool>, uses_tls: bool) {
        let mut retry = RetryState::new(pool.clone(), uses_tls, 0, HostKey::NONE, true);
        let mut unlisted: Vec<_> = pool.connector.addresses.iter().collect();
        while let Some(host) = retry.select_without_attempt(self.origins)
            && let Some(address) = pool.find_address(&host)
        {
            unlisted.retain(|&other| other != address);
            let endpoint = host.endpoint(uses_tls);
            let is_first = self.explanation.origins.is_empty();
            let has_equals = unlisted
                .iter()
                .any(|other| other.active && other.server_role == address.server_role);
            let health = match self.origins.get_state(endpoint).down {
                Some(cause) => format!("down ({}), and is tried when nothing else is left", cause),
                None if !is_first || !has_equals => "up".into(),
                None => format!(
                    "up, and shares requests {}",
                    match pool.connector.method {
                        Method::RoundRobin => "by round robin",
                        Method::LeastConn => "by load",
                        Method::IpHash => "by the client's address",
                    }
                ),
            };
            let step = if is_first { "origin" } else { "failing that" };
            self.add_step(
                step,
                endpoint.address,
                format!("{} is {health}", describe_address(address)),
            );
            self.explanation.origins.push(endpoint.address.to_string());
            let warning = pool.connector.describe_unset_https_port(address);
            if let Some(warning) = warning.filter(|_| uses_tls) {
                self.add_step("warning", "https_port is not set", warning);
            }
        }
        let has_retries =
            self.explanation.origins.len() <= pool.connector.max_retries.unwrap_or(0) as usize;
        for address in unlisted {
            let why = match address.active {
                false => "is drained",
                true if has_retries && pool.is_resolved(address) => {
                    "is at max_open_requests, or is down while another is"
                }
                true if has_retries => "has no address in DNS",
                true => "is beyond max_retries",
            };
            let origin = format!("{}, port {}", address.address, address.port(uses_tls));
            self.add_step(
                "not tried",
                origin,
                format!("{} {why}", describe_address(address)),
            );
        }
    }
}
