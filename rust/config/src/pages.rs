//! The built-in error pages, which clients get when no origin responds.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};

pub struct Page {
    /// A file `<name>.html` in `pages_dir` overrides it.
    pub name: &'static str,
    pub status: u16,
    pub body: Vec<u8>,
}

const BUILT_IN: [(&str, u16, &str, &str); 11] = [
    (
        "bad-request",
        400,
        "Bad request",
        "This address cannot be served.",
    ),
    (
        "site-not-found",
        404,
        "Site not found",
        "There is no site at this address.",
    ),
    (
        "domain-not-configured",
        404,
        "Domain not configured",
        "This domain is not connected to a site.",
    ),
    (
        "not-found",
        404,
        "Not found",
        "There is nothing at this address.",
    ),
    (
        "not-allowed",
        405,
        "Method not allowed",
        "This address can only be read.",
    ),
    (
        "misdirected",
        421,
        "Misdirected request",
        "This connection was opened for another name.",
    ),
    (
        "error",
        500,
        "Request failed",
        "The site could not handle this request.",
    ),
    (
        "bad-gateway",
        502,
        "Site not responding",
        "The site's server could not be reached. Try again soon.",
    ),
    (
        "unavailable",
        503,
        "Site unavailable",
        "This site is unavailable for now. Try again soon.",
    ),
    (
        "gateway-timeout",
        504,
        "Site not responding",
        "The site's server took too long. Try again soon.",
    ),
    (
        "loop",
        508,
        "Loop detected",
        "This site's route leads back to the proxy.",
    ),
];

pub fn load_pages(dir: Option<&Path>) -> Result<Vec<Page>> {
    if let Some(dir) = dir {
        fs::read_dir(dir)
            .with_context(|| format!("waypost.pages_dir: cannot read {}", dir.display()))?;
    }
    let page = |(name, status, title, text): (&'static str, u16, &str, &str)| {
        let path = dir.map(|dir| dir.join(format!("{name}.html")));
        let body = match path
            .as_ref()
            .map_or(Err(io::ErrorKind::NotFound.into()), fs::read)
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => include_str!("page.html")
                .replace("{title}", title)
                .replace("{text}", text)
                .into(),
            read => read.with_context(|| format!("waypost.pages_dir: cannot read {name}.html"))?,
        };
        Ok(Page { name, status, body })
    };
    BUILT_IN.into_iter().map(page).collect()
}
