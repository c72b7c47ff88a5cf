//! Parses JSON bodies, regardless of their Content-Type.

use std::fmt;

use serde::de::Deserialize;
use serde_json::Value;
use serde_path_to_error::Segment;
use waypost_api_types::error::{PathSegment, ValidationError};
use waypost_model::json::{for_each_entry, strip_bom};
use waypost_model::message::{describe_type, truncate_middle};
use waypost_model::resource::FieldError;

use crate::error::ApiError;

/// serde's errors quote keys and strings at several times their size, so none may fill a batch.
/// The largest object, with every byte escaped, is shorter than this.
const STRING_BYTES_MAX: usize = 8 << 20;

pub fn to_syntax_error(error: serde_json::Error) -> ApiError {
    ApiError::invalid(
        "json_invalid",
        &["body"],
        format!("the body must be a JSON object: {error}"),
    )
}

/// serde also deserializes a struct from an array and an enum from an object. Both appear as a
/// difference in JSON type between `input` and `parsed`, the deserialized value serialized again.
pub fn check_shape(input: &Value, parsed: &Value) -> Result<(), FieldError> {
    let check = |segment: &dyn fmt::Display, input: &Value, parsed: &Value| match (input, parsed) {
        (Value::Array(_), Value::Object(_)) => Err(FieldError::new(segment, "must be an object")),
        (Value::Object(_), Value::String(_)) => Err(FieldError::new(segment, "must be a string")),
        _ => check_shape(input, parsed).map_err(|error| error.with_parent(segment)),
    };
    match input {
        Value::Object(fields) => fields
            .iter()
            .try_for_each(|(key, input)| check(key, input, &parsed[key])),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .try_for_each(|(index, input)| check(&index, input, &parsed[index])),
        _ => Ok(()),
    }
}

pub fn parse_json<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, ApiError> {
    // This also rejects an array, from which serde would deserialize a struct.
    let mut has_long_string = false;
    for_each_entry(json, |key, value| {
        has_long_string |= key.len() > STRING_BYTES_MAX;
        has_long_string |= value.get().starts_with('"') && value.get().len() > STRING_BYTES_MAX;
    })
    .map_err(to_syntax_error)?;
    if has_long_string {
        return Err(ApiError::TooLarge(
            "the limit for an object, or any other string, is 1 MiB".into(),
        ));
    }
    let mut deserializer = serde_json::Deserializer::from_slice(strip_bom(json));
    serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        let mut loc = vec![PathSegment::Key("body".into())];
        loc.extend(error.path().iter().filter_map(|segment| match segment {
            Segment::Seq { index } => Some(PathSegment::Index(*index)),
            Segment::Map { key } => Some(PathSegment::Key(truncate_middle(key))),
            Segment::Enum { .. } | Segment::Unknown => None,
        }));
        let message = truncate_middle(&error.inner().to_string());
        let msg = message
            .rsplit_once(" at line ")
            .map_or(&*message, |(cause, _)| cause);
        let msg = match msg.rsplit_once(", expected ") {
            Some((found, expected)) => {
                format!("{found}, expected {}", describe_type(expected, "an object"))
            }
            None => msg.to_owned(),
        };
        let kind = if let Some(field) = msg.strip_prefix("missing field `") {
            loc.push(PathSegment::Key(field.trim_end_matches('`').to_owned()));
            "missing"
        } else if msg.starts_with("unknown field") {
            "extra_forbidden"
        } else if msg.starts_with("invalid type") {
            "type_error"
        } else {
            "value_error"
        };
        ApiError::Invalid(ValidationError {
            kind: kind.into(),
            loc,
            msg,
            code: None,
        })
    })
}
