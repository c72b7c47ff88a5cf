//! Value types and validation helpers that several resource kinds share.

use std::borrow::Cow;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

use crate::name::{MapKind, Name};

const PATH_BYTES_MAX: usize = 1024;
/// Characters that must be percent-encoded in a request line.
const UNSAFE: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'#');

/// A validation error at a dotted field path such as `addresses.1.weight`.
#[derive(Debug, PartialEq, Eq)]
pub struct FieldError {
    pub field_path: String,
    pub reason: String,
    pub code: Option<u32>,
}

impl FieldError {
    pub fn new(field_path: impl Display, reason: impl Display) -> Self {
        Self {
            field_path: field_path.to_string(),
            reason: reason.to_string(),
            code: None,
        }
    }

    /// Prefixes the field path with `parent`, a field or list item.
    pub fn with_parent(self, parent: impl Display) -> Self {
        Self {
            field_path: format!("{parent}.{}", self.field_path),
            ..self
        }
    }
}

pub(super) fn check_range<T: PartialOrd + Display>(
    field_path: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), FieldError> {
    let (min, max) = (range.start(), range.end());
    if range.contains(&value) {
        Ok(())
    } else {
        Err(FieldError::new(
            field_path,
            format!("must be from {min} to {max}, not {value}"),
        ))
    }
}

pub(super) fn check_count(field_path: &str, count: usize, max: usize) -> Result<(), FieldError> {
    if (1..=max).contains(&count) {
        Ok(())
    } else {
        Err(FieldError::new(
            field_path,
            format!("must have 1 to {max} entries, not {count}"),
        ))
    }
}

/// Normalizes each item of the list `field`.
pub(super) fn normalize_each<T>(
    field: &str,
    items: &mut [T],
    mut normalize: impl FnMut(&mut T) -> Result<(), FieldError>,
) -> Result<(), FieldError> {
    let mut items = items.iter_mut().enumerate();
    items.try_for_each(|(index, item)| {
        normalize(item).map_err(|error| error.with_parent(format_args!("{field}.{index}")))
    })
}

pub(super) fn normalize_name(field_path: &str, name: &mut String) -> Result<(), FieldError> {
    *name = Name::parse(MapKind::Sites, name)
        .map_err(|error| FieldError::new(field_path, error))?
        .into_string();
    Ok(())
}

/// Percent-decodes a path and merges repeated slashes. Returns `None` if it has a dot segment in
/// any encoding that an origin might resolve.
pub fn decode_path(raw: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut path: Cow<'_, [u8]> = percent_decode(raw).into();
    if path.windows(2).any(|pair| pair == b"//") {
        path.to_mut()
            .dedup_by(|later, earlier| *later == b'/' && *earlier == b'/');
    }
    let is_dots = |segment: &[u8]| {
        matches!(
            segment,
            [b'.'] | [b'.', b'.'] | [b'.', b';', ..] | [b'.', b'.', b';', ..]
        )
    };
    (!path.split(|byte| matches!(byte, b'/' | b'\\')).any(is_dots)).then_some(path)
}

/// Validates `path` and percent-encodes it for a request line.
pub(super) fn normalize_path(
    field_path: &str,
    path: &mut String,
    allows_query: bool,
) -> Result<(), FieldError> {
    let input = path.trim();
    let encoded = utf8_percent_encode(input, UNSAFE).to_string();
    let reason = if !input.starts_with('/') {
        "must start with /"
    } else if encoded.len() > PATH_BYTES_MAX {
        "must have at most 1024 characters once percent-encoded"
    } else if !allows_query && input.contains('?') {
        "is a path, and cannot have a query"
    } else if decode_path(input.split('?').next().unwrap_or_default().as_bytes()).is_none() {
        "cannot have . or .. as a segment"
    } else {
        *path = encoded;
        return Ok(());
    };
    Err(FieldError::new(field_path, reason))
}

/// A time in seconds, which may have a fraction.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
pub struct Seconds(pub f64);

impl Seconds {
    pub fn to_duration(self) -> Duration {
        Duration::try_from_secs_f64(self.0).unwrap_or_default()
    }

    /// Rounds to milliseconds, nginx's resolution, which also keeps the stored text exact.
    pub(super) fn normalize(
        &mut self,
        field_path: &str,
        range: RangeInclusive<f64>,
    ) -> Result<(), FieldError> {
        check_range(field_path, self.0, range)?;
        self.0 = (self.0 * 1000.0).round() / 1000.0;
        Ok(())
    }
}

impl Serialize for Seconds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.fract() == 0.0 {
            serializer.serialize_u64(self.0 as u64)
        } else {
            serializer.serialize_f64(self.0)
        }
    }
}

/// One status, such as `200`, or a range, such as `"200-399"`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a status such as 200, or a range such as \"200-399\""
)]
pub enum Statuses {
    One(u16),
    Range(String),
}

impl Statuses {
    pub fn to_range(&self) -> Option<RangeInclusive<u16>> {
        let (min, max) = match self {
            Self::One(status) => (*status, *status),
            Self::Range(text) => {
                let (min, max) = text.split_once('-').unwrap_or((text, text));
                (min.trim().parse().ok()?, max.trim().parse().ok()?)
            }
        };
        (100 <= min && min <= max && max <= 599).then_some(min..=max)
    }
}
