//! `/v1/explain`.

use tokio::task::block_in_place;
use url::{Position, Url};
use waypost_api_types::explain::Explanation;
use waypost_model::name::parse_client_host;
use waypost_proxy::explain::{ExplainedUrl, explain};

use super::tags;
use crate::context::RequestContext;
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::openapi::{Operation, Parameter};
use crate::permission::Permission;
use crate::response::Response;

pub fn declare_endpoints() -> Vec<Endpoint> {
    let url = Parameter::query_string(
        "url",
        "The URL that a client would request. The default scheme is https.",
    )
    .with_format("url")
    .into_required("https://www.example.com/static/app.css");
    vec![Endpoint::new(
        "GET",
        "/v1/explain",
        Handler::from_read(Permission::FullAuthority, explain_url),
        Operation::new(tags::MONITORING, "explain", "Explain a URL")
            .with_description(
                "Which route, rule, connector, origin and cache setting a GET would get on this \
                 node, and why. No origin is contacted. Needs full authority.",
            )
            .with_parameters([url])
            .with_response::<Explanation>()
            .with_errors(&[422]),
    )]
}

/// Drops the port, as the proxy does from a client's Host header.
fn parse_url(input: &str) -> Option<ExplainedUrl> {
    let has_scheme = input
        .split_once("://")
        .is_some_and(|(scheme, _)| !scheme.contains(['/', '?']));
    let absolute_url = if has_scheme {
        input.into()
    } else {
        format!("https://{input}")
    };
    let url = Url::parse(&absolute_url)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && !input.starts_with('/'))?;
    let host = url.host_str()?;
    Some(ExplainedUrl {
        is_https: url.scheme() == "https",
        host: parse_client_host(host.as_bytes()).map_or(host.into(), |name| name.into_string()),
        uri: url[Position::BeforePath..Position::AfterQuery].into(),
    })
}

fn explain_url(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let mut request = context
        .query
        .get_text("url")
        .and_then(parse_url)
        .ok_or_else(|| {
            let cause = "give a URL such as https://www.example.com/path";
            ApiError::invalid("value_error", &["query", "url"], cause)
        })?;
    let (api, state) = (context.api, context.get_state()?);
    request.host = context.qualify_host(&state, request.host);
    let explanation = block_in_place(|| {
        explain(
            &api.setup.config,
            &api.control_block,
            &api.origins,
            &state,
            &request,
        )
    });
    Ok(Response::from_json(&explanation).with_generation(state.generation()))
}
