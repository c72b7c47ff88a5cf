//! Rules that give each path a connector and a cache setting.

use std::fmt;

use bytes::Bytes;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::kind::{ResourceKind, ResourceLookup, decode_json, encode_json};
use super::values::{Invalid, check_count, check_range, tidy_each, tidy_name, tidy_path};
use super::{Collection, Connector, PageSet};
use crate::feature::FeatureLevel;
use crate::name::MapKind;

const RULES_MAX: usize = 200;
const YEAR_SECONDS: u32 = 365 * 24 * 3600;

/// Rules by path, and the pages to send when origins fail.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"rules": [
    {"path_prefix": "/", "connector": "app-origin"},
    {"path_prefix": "/static/", "cache": {"behavior": "override", "max_age": 60}}
]})))]
pub struct Application {
    /// For the connector and the cache separately, the last matching rule that sets it wins.
    #[schema(min_items = 1, max_items = 200)]
    pub rules: Vec<Rule>,
    /// The page set that replaces errors.
    #[serde(default)]
    #[schema(format = "site-name", examples("origin-down"))]
    pub page_set: Option<String>,
}

/// Settings for the paths that start with a prefix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Compared with the start of the decoded path.
    #[schema(format = "path", examples("/static/"))]
    pub path_prefix: String,
    /// Where these requests go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(format = "site-name", examples("app-origin"))]
    pub connector: Option<String>,
    /// Cache settings, `true` for the defaults, or `false` for no cache.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheSwitch>,
}

/// Cache settings, or a switch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
pub enum CacheSwitch {
    Switch(bool),
    Settings(Cache),
}

/// How long copies are kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    /// Who decides a copy's lifetime.
    pub behavior: Behavior,
    /// The lifetime in whole seconds under `override`.
    #[schema(maximum = 31_536_000, examples(60))]
    pub max_age: u32,
    /// For how many whole seconds after that a copy may answer when the origin fails.
    #[schema(maximum = 31_536_000, examples(300))]
    pub stale: u32,
    /// Remove cookies from the origin request, so that clients with cookies share cache entries.
    // Omitted when false, because feature level 0 rejects the field.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(examples(false))]
    pub ignore_cookies: bool,
}

/// `honor` stores only responses that state a lifetime; `override` always takes `max_age`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = CacheBehavior)]
pub enum Behavior {
    Honor,
    Override,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            behavior: Behavior::Honor,
            max_age: 60,
            stale: 300,
            ignore_cookies: false,
        }
    }
}

impl CacheSwitch {
    pub fn settings(self) -> Option<Cache> {
        match self {
            Self::Switch(on) => on.then(Cache::default),
            Self::Settings(cache) => Some(cache),
        }
    }
}

// The derived form would hide which field of the settings is wrong.
impl<'de> Deserialize<'de> for CacheSwitch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = CacheSwitch;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("cache settings, true or false")
            }

            fn visit_bool<E>(self, on: bool) -> Result<CacheSwitch, E> {
                Ok(CacheSwitch::Switch(on))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<CacheSwitch, A::Error> {
                Cache::deserialize(MapAccessDeserializer::new(map)).map(CacheSwitch::Settings)
            }
        }

        deserializer.deserialize_any(Either)
    }
}

impl ResourceKind for Application {
    const NOUN: &'static str = "application";
    const URL_SEGMENT: &'static str = "applications";
    const EXPORT_KEY: &'static str = "applications";
    const NAME_FORM: MapKind = MapKind::Sites;
    const DEPENDENCIES: &'static [Collection] = &[Collection::Connectors, Collection::PageSets];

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
        let connectors = self.connectors().map(|name| (Collection::Connectors, name));
        let page_set = (self.page_set.as_deref()).map(|name| (Collection::PageSets, name));
        connectors.chain(page_set).collect()
    }

    fn check_constraints(
        &self,
        name: &str,
        _: Option<&Self>,
        resources: &impl ResourceLookup,
    ) -> Result<(), String> {
        // The error page for a pool's failure cannot be fetched from that pool.
        let Some(set_name) = &self.page_set else {
            return Ok(());
        };
        let page_set = resources.get_as::<PageSet>(set_name);
        let mut pages = page_set.into_iter().flat_map(|page_set| &page_set.pages);
        let is_covered = |connector: &str| {
            !resources
                .get_as(connector)
                .is_some_and(Connector::is_storage)
                && self.connectors().any(|used| used == connector)
        };
        match pages.find(|page| page.code >= 500 && is_covered(&page.connector)) {
            None => Ok(()),
            Some(page) => Err(format!(
                "page set {set_name:?} takes its {} page from the connector {:?}, whose failures it covers in the application {name:?}",
                page.code, page.connector,
            )),
        }
    }

    fn keeps_epoch(&self, previous: &Self) -> bool {
        self.rules == previous.rules
    }

    fn required_feature_level(&self) -> FeatureLevel {
        let mut caches = self.rules.iter().filter_map(|rule| rule.cache?.settings());
        caches.any(|cache| cache.ignore_cookies).into()
    }
}

/// Checks the constraints of each application that references `name` in `collection`.
pub(super) fn check_referring_applications(
    collection: Collection,
    name: &str,
    resources: &impl ResourceLookup,
) -> Result<(), String> {
    resources
        .list_referrers(collection, name)
        .filter(|&(collection, _)| collection == Collection::Applications)
        .filter_map(|(_, name)| Some((name, resources.get_as::<Application>(name)?)))
        .try_for_each(|(name, application)| application.check_constraints(name, None, resources))
}

impl Application {
    /// Checks what a user sent, and brings it into stored form.
    pub fn tidy(&mut self) -> Result<(), Invalid> {
        check_count("rules", self.rules.len(), RULES_MAX)?;
        tidy_each("rules", &mut self.rules, Rule::tidy)?;
        if !self
            .rules
            .iter()
            .any(|rule| rule.path_prefix == "/" && rule.connector.is_some())
        {
            return Err(Invalid::new(
                "rules",
                "some rule must give the path_prefix \"/\" a connector",
            ));
        }
        self.page_set
            .as_mut()
            .map_or(Ok(()), |name| tidy_name("page_set", name))
    }

    pub fn connectors(&self) -> impl Iterator<Item = &str> {
        self.rules
            .iter()
            .filter_map(|rule| rule.connector.as_deref())
    }
}

impl Rule {
    fn tidy(&mut self) -> Result<(), Invalid> {
        if self.path_prefix.trim_end().ends_with('*') {
            return Err(Invalid::new(
                "path_prefix",
                "is a prefix, not a pattern: leave the * out",
            ));
        }
        tidy_path("path_prefix", &mut self.path_prefix, false)?;
        self.connector
            .as_mut()
            .map_or(Ok(()), |name| tidy_name("connector", name))?;
        if let Some(cache) = self.cache.and_then(CacheSwitch::settings) {
            check_range("cache.max_age", cache.max_age, 0..=YEAR_SECONDS)?;
            check_range("cache.stale", cache.stale, 0..=YEAR_SECONDS)?;
            self.cache = Some(CacheSwitch::Settings(cache));
        }
        Ok(())
    }
}
