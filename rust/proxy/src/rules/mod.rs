//! An application's rules, compiled for lookup. For each setting, the last matching rule that has it wins.

mod prefix_index;

use std::rc::Rc;

use waypost_model::resource::{Application, Cache, Rule, decode_path};

use self::prefix_index::PrefixIndex;

pub struct CompiledRules {
    connectors: PrefixIndex<String>,
    caches: PrefixIndex<Option<Cache>>,
    pub page_set: Option<Rc<str>>,
}

/// The settings that apply to one request.
#[derive(Clone, Copy, Default)]
pub struct RuleSettings {
    /// The index of the rule that selected the connector.
    pub connector_rule: Option<usize>,
    /// The index of the rule that set `cache`.
    pub cache_rule: Option<usize>,
    pub cache: Option<Cache>,
}

/// Indexes the rules for which `get_setting` has a value.
fn index_setting<T>(
    rules: &[Rule],
    get_setting: impl Fn(&Rule) -> Option<T>,
) -> Option<PrefixIndex<T>> {
    let mut entries = Vec::new();
    for (index, rule) in rules.iter().enumerate() {
        let prefix = decode_path(rule.path_prefix.as_bytes())?;
        entries.extend(get_setting(rule).map(|setting| (prefix.into_owned(), (index, setting))));
    }
    Some(PrefixIndex::new(entries))
}

impl CompiledRules {
    pub fn parse(json: &[u8]) -> Option<Self> {
        let application: Application = serde_json::from_slice(json).ok()?;
        let rules = &application.rules;
        Some(Self {
            connectors: index_setting(rules, |rule| rule.connector.clone())?,
            caches: index_setting(rules, |rule| Some(rule.cache?.settings()))?,
            page_set: application.page_set.map(Rc::from),
        })
    }

    /// The connector's name and the other settings for the decoded `path`.
    #[inline]
    pub fn match_path(&self, path: &[u8]) -> Option<(&str, RuleSettings)> {
        let (connector_rule, connector) = self.connectors.find_last_match(path)?;
        let cache = self.caches.find_last_match(path);
        let settings = RuleSettings {
            connector_rule: Some(*connector_rule),
            cache_rule: cache.map(|(index, _)| *index),
            cache: cache.and_then(|(_, cache)| *cache),
        };
        Some((connector, settings))
    }
}
