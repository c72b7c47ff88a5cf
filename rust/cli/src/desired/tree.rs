//! A common tree for TOML and JSON, in which each value has its byte offset in the file.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use waypost_api_types::error::PathSegment;
use waypost_model::message::get_confusable_hint;

use crate::operate::pairs::Pairs;

const DEPTH_MAX: usize = 16;

pub struct Node<'a> {
    /// The offset of its key. In JSON and in lists, it is the offset of the value.
    pub offset: usize,
    pub value: NodeValue<'a>,
}

pub enum NodeValue<'a> {
    Text(Cow<'a, str>),
    Scalar(Value),
    List(Vec<Node<'a>>),
    /// JSON may repeat a key.
    Table(Vec<(Cow<'a, str>, Node<'a>)>),
}

/// A byte offset in the file, and the error message.
pub struct ParseError(pub usize, pub String);

pub fn from_toml(text: &str) -> Result<Node<'_>, ParseError> {
    // The parser's own rendering of an error quotes the line, which may hold a private key.
    let root = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let hint = match error.message() {
            message if message.contains("dotted key") || message.contains("duplicate key") => {
                "; give each name once, and put a name that has dots in quotes"
            }
            _ => get_confusable_hint(text, offset),
        };
        let message = format!("this is not valid TOML: {}{hint}", error.message());
        ParseError(offset, message)
    })?;
    convert_toml(0, DeValue::Table(root.into_inner()))
}

fn convert_toml(offset: usize, value: DeValue<'_>) -> Result<Node<'_>, ParseError> {
    let number = |number: Option<serde_json::Number>| {
        let value = number.map(|number| NodeValue::Scalar(number.into()));
        value.ok_or_else(|| ParseError(offset, "this number is out of range".into()))
    };
    let value = match value {
        DeValue::String(text) => NodeValue::Text(text),
        DeValue::Boolean(boolean) => NodeValue::Scalar(boolean.into()),
        DeValue::Integer(integer) => number(
            i64::from_str_radix(integer.as_str(), integer.radix())
                .ok()
                .map(Into::into),
        )?,
        DeValue::Float(float) => number(
            float
                .as_str()
                .parse()
                .ok()
                .and_then(serde_json::Number::from_f64),
        )?,
        DeValue::Datetime(_) => {
            return Err(ParseError(
                offset,
                "no field accepts a date; put text in quotes".into(),
            ));
        }
        DeValue::Array(elements) => {
            let item = |item: Spanned<_>| convert_toml(item.span().start, item.into_inner());
            NodeValue::List(elements.into_iter().map(item).collect::<Result<_, _>>()?)
        }
        DeValue::Table(table) => {
            let mut entries = Vec::with_capacity(table.len());
            for (key, value) in table {
                let node = convert_toml(key.span().start, value.into_inner())?;
                entries.push((key.into_inner(), node));
            }
            entries.sort_by_key(|(_, node)| node.offset);
            NodeValue::Table(entries)
        }
    };
    Ok(Node { offset, value })
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Converts an `error` from parsing the part of `file` that begins at `start`.
fn convert_json_error(file: &str, start: usize, error: &serde_json::Error) -> ParseError {
    let before = file[start..]
        .split_inclusive('\n')
        .take(error.line().saturating_sub(1));
    let message = error.to_string();
    let cause = message
        .rsplit_once(" at line ")
        .map_or(&*message, |(cause, _)| cause);
    ParseError(
        start + before.map(str::len).sum::<usize>(),
        format!("this is not valid JSON: {cause}"),
    )
}

pub fn from_json(text: &str) -> Result<Node<'_>, ParseError> {
    // Only parsing into a `Value` reports a trailing comma, so an invalid file is parsed again.
    let root = serde_json::from_str(text).map_err(|error| {
        convert_json_error(
            text,
            0,
            &serde_json::from_str::<Value>(text).err().unwrap_or(error),
        )
    })?;
    convert_json(text, root, 0)
}

fn convert_json<'a>(
    file: &'a str,
    raw: &'a RawValue,
    depth: usize,
) -> Result<Node<'a>, ParseError> {
    let text = raw.get();
    let offset = text.as_ptr().addr() - file.as_ptr().addr();
    if depth > DEPTH_MAX {
        return Err(ParseError(offset, "this is nested too deeply".into()));
    }
    let (to_error, child) = (
        |error| convert_json_error(file, offset, &error),
        |raw| convert_json(file, raw, depth + 1),
    );
    let value = match text.as_bytes()[0] {
        b'"' => NodeValue::Text(serde_json::from_str::<Text<'_>>(text).map_err(to_error)?.0),
        b'[' => {
            let elements: Vec<&RawValue> = serde_json::from_str(text).map_err(to_error)?;
            NodeValue::List(elements.into_iter().map(child).collect::<Result<_, _>>()?)
        }
        b'{' => {
            let Pairs::<Text<'_>, _>(entries) = serde_json::from_str(text).map_err(to_error)?;
            let entries = entries.into_iter();
            NodeValue::Table(
                entries
                    .map(|(key, raw)| Ok((key.0, child(raw)?)))
                    .collect::<Result<_, _>>()?,
            )
        }
        _ => NodeValue::Scalar(serde_json::from_str(text).map_err(to_error)?),
    };
    Ok(Node { offset, value })
}

impl Node<'_> {
    pub fn to_json(&self) -> Result<Value, ParseError> {
        Ok(match &self.value {
            NodeValue::Text(text) => text.as_ref().into(),
            NodeValue::Scalar(value) => value.clone(),
            NodeValue::List(elements) => elements
                .iter()
                .map(Self::to_json)
                .collect::<Result<_, _>>()?,
            NodeValue::Table(entries) => {
                let mut object = serde_json::Map::new();
                for (key, node) in entries {
                    if object.insert(key.to_string(), node.to_json()?).is_some() {
                        return Err(ParseError(
                            node.offset,
                            format!("{key:?} is given twice; remove one"),
                        ));
                    }
                }
                object.into()
            }
        })
    }

    /// Returns the offset of the value at `field_path`, or of its nearest existing ancestor.
    pub fn find_offset(&self, field_path: &[PathSegment]) -> usize {
        let Some((segment, rest)) = field_path.split_first() else {
            return self.offset;
        };
        let next = match (&self.value, segment) {
            (NodeValue::List(elements), PathSegment::Index(index)) => elements.get(*index),
            (NodeValue::Table(entries), PathSegment::Key(key)) => entries
                .iter()
                .find(|entry| entry.0 == *key)
                .map(|entry| &entry.1),
            _ => None,
        };
        next.map_or(self.offset, |node| node.find_offset(rest))
    }
}
