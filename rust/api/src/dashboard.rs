//! `/dashboard`, bundled into one HTML document with inline styles and scripts.

use std::sync::OnceLock;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;

use super::Api;
use super::response::Response;

const STYLE: &str = concat!(
    include_str!("../dashboard/page.css"),
    include_str!("../dashboard/layout.css"),
    include_str!("../dashboard/traffic.css")
);

/// In dependency order. They are concatenated into one scope, so top-level names must be unique,
/// and an import must not use `as`.
const MODULES: [&str; 16] = [
    include_str!("../dashboard/dom.js"),
    include_str!("../dashboard/format.js"),
    include_str!("../dashboard/names.js"),
    include_str!("../dashboard/session.js"),
    include_str!("../dashboard/panel.js"),
    include_str!("../dashboard/plot.js"),
    include_str!("../dashboard/chart.js"),
    include_str!("../dashboard/series.js"),
    include_str!("../dashboard/summary.js"),
    include_str!("../dashboard/traffic.js"),
    include_str!("../dashboard/connectors.js"),
    include_str!("../dashboard/cluster.js"),
    include_str!("../dashboard/routes.js"),
    include_str!("../dashboard/changes.js"),
    include_str!("../dashboard/dashboard.js"),
    include_str!("../dashboard/main.js"),
];

/// Requires no credential: the zone name is the only cluster data in the document.
pub fn get_page(api: &Api) -> Response {
    // A config change starts new workers, so the document never needs rebuilding.
    static DOCUMENT: OnceLock<Document> = OnceLock::new();
    let document = DOCUMENT.get_or_init(|| Document::new(api.setup.config.zone.name()));
    Response::from_bytes("text/html; charset=utf-8", document.html.clone())
        .with_header("Content-Security-Policy", &document.policy)
        .with_header("X-Content-Type-Options", "nosniff")
        .with_header("Cache-Control", "no-cache")
}

struct Document {
    html: Bytes,
    /// A Content-Security-Policy that allows only the inline code and same-origin requests.
    policy: String,
}

impl Document {
    /// `zone` is a validated DNS name, so it needs no escaping.
    fn new(zone: &str) -> Self {
        let script = MODULES.map(strip_imports).concat();
        let assets = format!("<style>{STYLE}</style>\n<script type=\"module\">{script}</script>");
        let html = include_str!("../dashboard/page.html")
            .replace("{zone}", zone)
            .replace("{assets}", &assets);
        let [style, script] = [STYLE, &script].map(hash_source);
        Self {
            html: html.into(),
            policy: format!(
                "default-src 'none'; script-src {script}; style-src {style}; \
                 connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
                 frame-ancestors 'none'"
            ),
        }
    }
}

/// Removes the import statements, each of which may span several lines.
fn strip_imports(module: &str) -> String {
    let mut is_import = false;
    module
        .split_inclusive('\n')
        .filter(|line| {
            let should_remove = is_import || line.starts_with("import ");
            is_import = should_remove && !line.contains(';');
            !should_remove
        })
        .collect()
}

fn hash_source(text: &str) -> String {
    let hash = BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes()));
    format!("'sha256-{hash}'")
}
