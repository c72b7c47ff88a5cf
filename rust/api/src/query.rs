//! A request's query string.

use std::ops::RangeInclusive;

use url::form_urlencoded;

use crate::error::ApiError;

/// The Jaro-Winkler similarity to a known key at which an unknown key counts as a typo.
const TYPO_SIMILARITY_MIN: f64 = 0.8;

#[derive(Default)]
pub struct Query(Vec<(&'static str, String)>);

fn build_error(key: &str, cause: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(
        "value_error",
        &["query", key],
        format_args!("{key} {cause}"),
    )
}

fn find_similar_key(key: &str, known_keys: &[&'static str]) -> Option<&'static str> {
    let key = key.to_ascii_lowercase();
    let scored = known_keys
        .iter()
        .map(|&known| (strsim::jaro_winkler(known, &key), known));
    let (similarity, closest) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (similarity >= TYPO_SIMILARITY_MIN).then_some(closest)
}

impl Query {
    /// Ignores other keys than `known_keys`, except for typos: `dryrun=true` must not write.
    pub fn parse(uri: &[u8], known_keys: &[&'static str]) -> Result<Self, ApiError> {
        let text = uri.splitn(2, |&byte| byte == b'?').nth(1);
        let mut query = Self::default();
        for (key, value) in form_urlencoded::parse(text.unwrap_or_default()) {
            if let Some(key) = known_keys.iter().find(|&&known| known == key) {
                if query.get(key).is_some() {
                    return Err(build_error(key, "is given twice"));
                }
                query.0.push((key, value.trim().to_owned()));
            } else if let Some(similar) = find_similar_key(&key, known_keys) {
                return Err(build_error(
                    &key,
                    format_args!("is unknown; did you mean {similar}?"),
                ));
            }
        }
        Ok(query)
    }

    /// Returns the trimmed value, which may be empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        let entry = self.0.iter().find(|entry| entry.0 == key);
        entry.map(|(_, value)| value.as_str())
    }

    /// Returns the trimmed value, unless it is empty.
    pub fn get_text(&self, key: &str) -> Option<&str> {
        self.get(key).filter(|value| !value.is_empty())
    }

    pub fn get_number(&self, key: &str) -> Result<Option<u64>, ApiError> {
        self.get_number_in(key, 0..=i64::MAX as u64)
    }

    fn get_number_in(
        &self,
        key: &str,
        range: RangeInclusive<u64>,
    ) -> Result<Option<u64>, ApiError> {
        let (min, max) = (range.start(), range.end());
        let parse = |text: &str| {
            let number = text.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| {
                build_error(
                    key,
                    format_args!("must be a whole number from {min} to {max}"),
                )
            })
        };
        self.get(key).map(parse).transpose()
    }

    /// Returns the maximum number of items, or `usize::MAX` for all.
    pub fn get_limit(&self) -> Result<usize, ApiError> {
        let limit = self.get_number_in("limit", 1..=u32::MAX.into())?;
        Ok(limit.map_or(usize::MAX, |limit| limit as usize))
    }

    /// A key without a value means true.
    pub fn get_flag(&self, key: &str) -> Result<bool, ApiError> {
        match self.get(key).map(str::to_ascii_lowercase).as_deref() {
            None | Some("false" | "0" | "no") => Ok(false),
            Some("" | "true" | "1" | "yes") => Ok(true),
            Some(_) => Err(build_error(key, "must be true or false")),
        }
    }
}
