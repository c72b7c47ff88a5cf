//! Routing of unusual URIs.

use waypost_api::ROUTER;
use waypost_api::response::Response;

/// Returns the matched template with its parameters, or the head of the error response.
fn route_request(method: &str, uri: &[u8]) -> Result<String, String> {
    match ROUTER.find_endpoint(method, uri) {
        Ok((endpoint, params)) => {
            let path = str::from_utf8(&params.path).unwrap();
            Ok(format!("{}|{}|{path}", endpoint.path, params.name))
        }
        Err(error) => Err(Response::from(error).encode(true).0),
    }
}

#[test]
fn leading_slashes_one_trailing_slash_and_the_query_are_ignored() {
    for uri in ["/v1/sites", "///v1/sites", "/v1/sites/", "/v1/sites/?a=/b"] {
        assert_eq!(
            route_request("HEAD", uri.as_bytes()).unwrap(),
            "/v1/sites||"
        );
    }
}

#[test]
fn name_is_percent_decoded_and_object_path_is_not() {
    for (uri, expected) in [
        (&b"/v1/sites/a%2Fb"[..], "/v1/sites/{name}|a/b|"),
        (b"/v1/sites/%\xc3\xbc", "/v1/sites/{name}|%ü|"),
        (b"/v1/sites/\xff", "/v1/sites/{name}|\u{fffd}|"),
        (b"/v1/sites/{name}", "/v1/sites/{name}|{name}|"),
        (b"/v1/connectors/health", "/v1/connectors/{name}|health|"),
        (
            b"/v1/connectors/a/objects/",
            "/v1/connectors/{name}/objects|a|",
        ),
        (
            b"/v1/connectors/a/objects/b%20//c//",
            "/v1/connectors/{name}/objects/{path}|a|/b%20//c/",
        ),
    ] {
        assert_eq!(route_request("GET", uri).unwrap(), expected);
    }
}

#[test]
fn empty_parameter_or_extra_segment_gets_404() {
    for (method, uri) in [
        ("GET", ""),
        ("GET", "/"),
        ("GET", "/v1/sites//"),
        ("GET", "/v1/sites/a//"),
        ("GET", "/v1/sites/a/b"),
        ("GET", "/v1/%73ites"),
        ("GET", "/v1/connectors//health"),
        ("GET", "/v1/connectors//objects/a"),
        ("GET", "/v1/connectors/a/objects//"),
        ("GET", "/v1/connectors/a/objects//b"),
        ("PUT", "/v1/sites/"),
        ("PUT", "/v1/domains/"),
    ] {
        let head = route_request(method, uri.as_bytes()).unwrap_err();
        assert!(head.starts_with("404\t"), "{method} {uri}: {head}");
    }
}

#[test]
fn unsupported_method_gets_405_with_the_allowed_methods() {
    for (uri, allow) in [
        ("/healthz", "GET, HEAD"),
        ("/v1/batch", "POST"),
        ("/v1/cluster/recovery", "GET, HEAD, POST"),
        ("/v1/sites", "GET, HEAD, PUT"),
        ("/v1/domains/a", "GET, HEAD, PATCH, DELETE"),
        ("/v1/page-sets/a", "GET, HEAD, PUT, DELETE"),
        ("/v1/connectors/a/objects/b", "GET, HEAD, PUT, DELETE"),
    ] {
        let head = route_request("OPTIONS", uri.as_bytes()).unwrap_err();
        assert!(head.starts_with("405\t"), "{uri}: {head}");
        assert!(
            head.ends_with(&format!("\tAllow\t{allow}")),
            "{uri}: {head}"
        );
    }
}
