//! A team's own error pages.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Collection;
use super::application::check_referring_applications;
use super::kind::{ResourceKind, ResourceLookup, decode_json, encode_json};
use super::values::{Invalid, Seconds, check_count, check_range, tidy_each, tidy_name, tidy_path};
use crate::feature::FeatureLevel;
use crate::name::MapKind;

/// Pages that replace errors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"pages": [
    {"code": 502, "connector": "error-pages", "uri": "/errors/503.html", "custom_status_code": 503}
]})))]
pub struct PageSet {
    /// One page for each status.
    #[schema(min_items = 1, max_items = 200)]
    pub pages: Vec<Page>,
    /// Also replace these statuses when an origin sends them. Any 4xx or 5xx may then be listed.
    #[serde(default)]
    #[schema(examples(false))]
    pub replace_origin_errors: bool,
}

/// The page for one status.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Page {
    /// The status that it replaces.
    #[schema(minimum = 400, maximum = 599, examples(502))]
    pub code: u16,
    /// Where the page is fetched from.
    #[schema(format = "site-name", examples("error-pages"))]
    pub connector: String,
    /// Its path there.
    #[schema(format = "path", examples("/errors/503.html"))]
    pub uri: String,
    /// Seconds between fetches.
    #[serde(default = "default_ttl")]
    #[schema(value_type = f64, minimum = 0.1, maximum = 31_536_000, examples(86_400))]
    pub ttl: Seconds,
    /// The status to send it with, if not `code`.
    #[serde(default)]
    #[schema(minimum = 200, maximum = 599, examples(503))]
    pub custom_status_code: Option<u16>,
}

fn default_ttl() -> Seconds {
    Seconds(300.0)
}

impl ResourceKind for PageSet {
    const NOUN: &'static str = "page set";
    const URL_SEGMENT: &'static str = "page-sets";
    const EXPORT_KEY: &'static str = "page_sets";
    const NAME_FORM: MapKind = MapKind::Sites;
    // A page may be served from an object.
    const DEPENDENCIES: &'static [Collection] = &[Collection::Connectors, Collection::Objects];

    fn encode(&self) -> Bytes {
        encode_json(self)
    }

    fn decode(bytes: &Bytes) -> Option<Self> {
        decode_json(bytes)
    }

    fn normalize(&mut self) -> Result<(), Invalid> {
        self.tidy()
    }

    fn references(&self) -> Vec<(Collection, &str)> {
        self.pages
            .iter()
            .map(|page| (Collection::Connectors, page.connector.as_str()))
            .collect()
    }

    fn check_constraints(
        &self,
        name: &str,
        _: Option<&Self>,
        resources: &impl ResourceLookup,
    ) -> Result<(), String> {
        check_referring_applications(Collection::PageSets, name, resources)
    }

    fn keeps_epoch(&self, previous: &Self) -> bool {
        self == previous
    }

    fn required_feature_level(&self) -> FeatureLevel {
        0
    }
}

impl PageSet {
    pub fn page(&self, status: u16) -> Option<&Page> {
        self.pages.iter().find(|page| page.code == status)
    }

    /// Checks what a user sent, and brings it into stored form.
    pub fn tidy(&mut self) -> Result<(), Invalid> {
        check_count("pages", self.pages.len(), 200)?;
        let mut seen = Vec::new();
        tidy_each("pages", &mut self.pages, |page| {
            check_range("code", page.code, 400..=599)?;
            if !self.replace_origin_errors && !(502..=504).contains(&page.code) {
                return Err(Invalid::new(
                    "code",
                    "the proxy itself makes only 502, 503 and 504; others need replace_origin_errors",
                ));
            }
            if seen.contains(&page.code) {
                return Err(Invalid::new("code", format!("{} has two pages", page.code)));
            }
            seen.push(page.code);
            tidy_name("connector", &mut page.connector)?;
            tidy_path("uri", &mut page.uri, true)?;
            page.ttl.tidy("ttl", 0.1..=31_536_000.0)?;
            match page.custom_status_code {
                Some(204 | 205 | 304) => Err(Invalid::new(
                    "custom_status_code",
                    "an answer with this status has no page",
                )),
                status => status.map_or(Ok(()), |status| {
                    check_range("custom_status_code", status, 200..=599)
                }),
            }
        })
    }
}
