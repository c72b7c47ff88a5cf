//! `/v1/purge`.

use url::{Position, Url};
use waypost_api_types::purge::{PURGE_PATH, PurgeRequest, Purged};
use waypost_model::command::Operation;
use waypost_model::name::parse_client_host;
use waypost_model::resource::{Application, FieldError};
use waypost_model::state::hash_url_to_slot;
use waypost_model::version::EncodedPart;

use crate::body;
use crate::context::{RequestContext, block_if_large};
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::kinds::ApiKind;
use crate::openapi;
use crate::permission::Permission;
use crate::response::Response;
use crate::write::WritePlan;

pub fn declare_endpoints() -> Vec<Endpoint> {
    vec![Endpoint::new(
        "POST",
        PURGE_PATH,
        Handler::from_write(Permission::FullAuthority, |context, json, _| {
            block_if_large(json.len(), || plan_purge(context, json))
        }),
        openapi::Operation::new(Application::DOCS.tag, "purge", "Purge the cache")
            .with_description(
                "Invalidates cache entries on every node. A host that has no route is rejected.",
            )
            .with_body::<PurgeRequest>()
            .with_response::<Purged>()
            .with_errors(&[409])
            .with_write_options(),
    )]
}

/// Returns the host, and the path and query both verbatim and as a browser would send them.
fn split_url(text: &str) -> Option<(String, [String; 2])> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let rest = text.trim().split('#').next()?.split_once("://")?.1;
    let verbatim = rest.find('/').map_or("/", |start| &rest[start..]);
    let normalized = &url[Position::BeforePath..Position::AfterQuery];
    Some((
        parse_client_host(url.host_str()?.as_bytes())?.into_string(),
        [verbatim.into(), normalized.into()],
    ))
}

fn build_operation(
    context: &RequestContext<'_>,
    request: &PurgeRequest,
) -> Result<Operation, ApiError> {
    if request.hosts.is_empty() && request.urls.is_empty() {
        return Err(ApiError::invalid(
            "missing",
            &["body"],
            "give hosts or urls to purge",
        ));
    }
    let hosts = request.hosts.iter().enumerate().map(|(index, host)| {
        let name = parse_client_host(host.as_bytes()).map(|name| name.into_string());
        name.ok_or_else(|| {
            FieldError::new(
                format_args!("hosts.{index}"),
                "expected a host name such as www.example.com",
            )
        })
    });
    let urls = request.urls.iter().enumerate().map(|(index, url)| {
        let invalid = |cause| FieldError::new(format_args!("urls.{index}"), cause);
        let (host, uris) = split_url(url)
            .ok_or_else(|| invalid("expected a URL such as https://www.example.com/a.css"))?;
        // Taken literally, a pattern would purge nothing and report success.
        let (path, query) = uris[0].split_once('?').unwrap_or((&uris[0], ""));
        if path.contains('*') || query.ends_with('*') {
            return Err(invalid(
                "wildcards are not supported: give exact URLs, or purge the host",
            ));
        }
        Ok((host, uris))
    });
    let (mut hosts, mut urls) = (
        hosts.collect::<Result<Vec<_>, _>>()?,
        urls.collect::<Result<Vec<_>, _>>()?,
    );

    let (state, zone) = (context.get_state()?, &context.api.setup.config.zone);
    for host in hosts
        .iter_mut()
        .chain(urls.iter_mut().map(|url| &mut url.0))
    {
        *host = context.qualify_host(&state, std::mem::take(host));
    }
    // A mistyped host would otherwise purge nothing and report success.
    let is_routed = |host: &&String| {
        let (kind, name) = zone.resolve_route(host);
        state.routes(kind).get(name).is_some()
    };
    if let Some(host) = hosts
        .iter()
        .chain(urls.iter().map(|url| &url.0))
        .find(|host| !is_routed(host))
    {
        return Err(ApiError::Conflict(format!(
            "the host {host:?} has no route"
        )));
    }
    let routes = hosts
        .iter()
        .map(|host| zone.resolve_route(host))
        .map(|(kind, name)| (kind, name.to_owned()));
    let mut slots: Vec<_> = urls
        .iter()
        .flat_map(|(host, uris)| {
            uris.iter()
                .map(|uri| hash_url_to_slot(host.as_bytes(), uri.as_bytes()))
        })
        .collect();
    slots.dedup();
    Ok(Operation::purge(routes.collect(), slots))
}

fn plan_purge(context: &RequestContext<'_>, json: &[u8]) -> Result<WritePlan, ApiError> {
    let request: PurgeRequest = body::parse_json(json)?;
    Ok(WritePlan {
        operation: build_operation(context, &request)?,
        selector: EncodedPart::default(),
        response: Response::from_json(&Purged {
            hosts: request.hosts.len(),
            urls: request.urls.len(),
        }),
    })
}
