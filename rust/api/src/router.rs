//! Finds the endpoint for a method and a URI.

use itertools::Itertools;
use percent_encoding::{CONTROLS, percent_decode_str, percent_encode};

use crate::context::PathParams;
use crate::endpoint::Endpoint;
use crate::error::ApiError;

pub struct Router {
    endpoints: Vec<Endpoint>,
    /// For each path template, the indexes in `endpoints` of its methods.
    paths: matchit::Router<Vec<usize>>,
}

impl Router {
    /// Panics if two of `endpoints` conflict.
    pub fn new(endpoints: Vec<Endpoint>) -> Self {
        let mut paths = matchit::Router::new();
        let indexes_by_path =
            (0..endpoints.len()).into_group_map_by(|&index| &endpoints[index].path);
        for (path, indexes) in indexes_by_path {
            let mut methods = indexes.iter().map(|&index| endpoints[index].method);
            assert!(methods.all_unique(), "{path} has a duplicate method");
            let result = paths.insert(path.replace("{path}", "{*path}"), indexes);
            result.expect("path templates do not conflict");
        }
        Self { endpoints, paths }
    }

    pub fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    /// Fails with 404 or 405. `uri` may have a query, and need not be UTF-8.
    pub fn find_endpoint(
        &self,
        method: &str,
        uri: &[u8],
    ) -> Result<(&Endpoint, PathParams), ApiError> {
        let mut path = uri.split(|&byte| byte == b'?').next().unwrap_or_default();
        // A base URL that ends in a slash produces these.
        while path.starts_with(b"//") {
            path = &path[1..];
        }
        // A script whose variable is empty must not replace every route.
        if method == "PUT" && matches!(path, b"/v1/sites/" | b"/v1/domains/") {
            let cause = "no name follows the slash; to replace the whole map, leave the slash out";
            return Err(ApiError::NotFound(cause.into()));
        }
        let (indexes, params) = self
            .match_path(path.strip_suffix(b"/").unwrap_or(path))
            .ok_or_else(|| ApiError::NotFound("there is no such path; see /docs".into()))?;
        let candidates = indexes.iter().map(|&index| &self.endpoints[index]);
        let method = if method == "HEAD" { "GET" } else { method };
        if let Some(endpoint) = candidates
            .clone()
            .find(|endpoint| endpoint.method == method)
        {
            return Ok((endpoint, params));
        }
        let mut methods = candidates.map(|endpoint| match endpoint.method {
            "GET" => "GET, HEAD",
            method => method,
        });
        Err(ApiError::MethodNotAllowed {
            allow: methods.join(", "),
        })
    }

    fn match_path(&self, path: &[u8]) -> Option<(&[usize], PathParams)> {
        // matchit requires UTF-8. Both parameters are percent-decoded later, so this loses nothing.
        let path = percent_encode(path, CONTROLS).to_string();
        let matched = self.paths.at(&path).ok()?;
        let mut params = PathParams::default();
        for (key, value) in matched.params.iter() {
            // A parameter does not start with an empty segment.
            if value.is_empty() || value.starts_with('/') {
                return None;
            }
            match key {
                "name" => params.name = percent_decode_str(value).decode_utf8_lossy().into_owned(),
                "path" => params.path = format!("/{value}").into_bytes(),
                _ => unreachable!("PathParams has no field for {{{key}}}"),
            }
        }
        Some((matched.value, params))
    }
}
