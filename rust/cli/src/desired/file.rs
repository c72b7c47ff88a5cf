//! Parses a desired-state file.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use serde_json::Value;
use waypost_model::name::{MapKind, Name};
use waypost_model::resource::{Collection, resolve_object_name};
use waypost_model::target::Target;

use super::export::{FIRST_LINE, LAST_LINE};
use super::section::Section;
use super::tree::{self, Node, NodeValue, ParseError};
use crate::client::percent_encode;
use crate::exit::ExitStatus;
use crate::files;

const OBJECT_FIELDS: [&str; 3] = ["content_type", "body", "body_base64"];

pub struct Source {
    pub name: String,
    text: String,
    is_json: bool,
}

/// One route or resource.
pub struct DesiredEntry<'a> {
    /// In canonical form, as is a route's target in `value`.
    pub name: String,
    pub value: Value,
    pub node: Node<'a>,
}

/// The entries of each section, by the section's key and sorted by name.
pub struct DesiredState<'a>(BTreeMap<&'static str, Vec<DesiredEntry<'a>>>);

impl<'a> DesiredState<'a> {
    pub fn entries(&self, section: Section) -> &[DesiredEntry<'a>] {
        self.0.get(section.key()).map_or(&[], Vec::as_slice)
    }

    pub fn entry_count(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    pub fn find_entry(&self, section: Section, name: &str) -> Option<&DesiredEntry<'a>> {
        let entries = self.entries(section);
        let found = entries.binary_search_by(|entry| entry.name.as_str().cmp(name));
        found.ok().map(|index| &entries[index])
    }
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        let name = if path == "-" {
            "standard input".into()
        } else {
            path.display().to_string()
        };
        let text = String::from_utf8(files::read_input(path)?).map_err(|error| {
            let line = get_line_number(error.as_bytes(), error.utf8_error().valid_up_to());
            ExitStatus::BadInput.with_message(format!(
                "{name}:{line}: this is not UTF-8 text; save the file as UTF-8"
            ))
        })?;
        // Normalizes line endings, so that a CRLF checkout does not change the objects in the file.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let is_json = text.trim_start().starts_with('{') || super::has_json_extension(path);
        Ok(Self {
            name,
            text,
            is_json,
        })
    }

    /// Whether it has the first line of an export, but not the last.
    pub fn is_truncated(&self) -> bool {
        self.text.starts_with(FIRST_LINE) && !self.text.contains(LAST_LINE)
    }

    pub fn format_location(&self, offset: usize) -> String {
        format!(
            "{}:{}",
            self.name,
            get_line_number(self.text.as_bytes(), offset)
        )
    }

    pub fn parse_entries(&self) -> Result<DesiredState<'_>> {
        self.parse().map_err(|ParseError(offset, cause)| {
            ExitStatus::BadInput.with_message(format!("{}: {cause}", self.format_location(offset)))
        })
    }

    fn parse(&self) -> Result<DesiredState<'_>, ParseError> {
        // An empty file is valid TOML, but is usually the result of a failed export or download.
        if self.text.trim().is_empty() {
            return Err(ParseError(0, "the file is empty".into()));
        }
        let parse = if self.is_json {
            tree::from_json
        } else {
            tree::from_toml
        };
        let mut state = DesiredState(Default::default());
        for (key, node) in expect_table(parse(&self.text)?, "the file")? {
            let section = parse_section(&key).map_err(|cause| ParseError(node.offset, cause))?;
            for (name, node) in expect_table(node, section.key())? {
                self.collect_entries(
                    section,
                    name,
                    node,
                    state.0.entry(section.key()).or_default(),
                )?;
            }
        }
        for section in Section::iter() {
            let entries = state.0.entry(section.key()).or_default();
            entries.sort_by(|a, b| a.name.cmp(&b.name));
            let mut pairs = entries.iter().tuple_windows();
            if let Some((first, second)) =
                pairs.find(|(a, b)| a.name == b.name && a.value != b.value)
            {
                let line = get_line_number(self.text.as_bytes(), first.node.offset);
                let cause = format!(
                    "the {} {:?} is also on line {line}, with another value; remove one",
                    section.noun(),
                    first.name
                );
                return Err(ParseError(second.node.offset, cause));
            }
            entries.dedup_by(|a, b| a.name == b.name);
        }
        Ok(state)
    }

    /// Appends the entries in `node`. TOML parses `www.example.com = …` as nested tables, so this
    /// joins the name again.
    fn collect_entries<'a>(
        &self,
        section: Section,
        name: Cow<'_, str>,
        node: Node<'a>,
        entries: &mut Vec<DesiredEntry<'a>>,
    ) -> Result<(), ParseError> {
        let follows_dot = |node: &Node<'_>| {
            self.text[..node.offset]
                .trim_end_matches([' ', '\t'])
                .ends_with('.')
        };
        let is_name_segment = |(_, inner): &(_, Node<'_>)| match section {
            Section::Routes(_) => follows_dot(inner),
            _ if section.name_form() == MapKind::Domains || section.parent().is_some() => {
                follows_dot(inner) && matches!(inner.value, NodeValue::Table(_))
            }
            _ => false,
        };
        match node.value {
            NodeValue::Table(children)
                if !children.is_empty() && children.iter().all(is_name_segment) =>
            {
                children.into_iter().try_for_each(|(rest, inner)| {
                    self.collect_entries(section, format!("{name}.{rest}").into(), inner, entries)
                })
            }
            _ => {
                let add_context = |offset, cause| {
                    ParseError(offset, format!("{} {name:?}: {cause}", section.noun()))
                };
                entries.push(DesiredEntry {
                    name: parse_name(section, &name)
                        .map_err(|cause| add_context(node.offset, cause))?,
                    value: parse_value(section, &node)
                        .map_err(|ParseError(offset, cause)| add_context(offset, cause))?,
                    node,
                });
                Ok(())
            }
        }
    }
}

fn get_line_number(text: &[u8], offset: usize) -> usize {
    1 + text
        .iter()
        .take(offset)
        .filter(|&&byte| byte == b'\n')
        .count()
}

fn expect_table<'a>(
    node: Node<'a>,
    description: &str,
) -> Result<Vec<(Cow<'a, str>, Node<'a>)>, ParseError> {
    match node.value {
        NodeValue::Table(children) => Ok(children),
        _ => Err(ParseError(
            node.offset,
            format!(
                "{description} must be a table with a key for each entry; `waypost export` shows the form"
            ),
        )),
    }
}

fn parse_section(key: &str) -> Result<Section, String> {
    let normalized = key.trim().to_lowercase().replace(['-', ' '], "_");
    let distance = |section: &Section| strsim::damerau_levenshtein(section.key(), &normalized);
    match Section::iter()
        .min_by_key(distance)
        .map(|it| (distance(&it), it))
    {
        Some((0, section)) => Ok(section),
        Some((1 | 2, closest)) => Err(format!(
            "there is no section {key:?}; did you mean {}?",
            closest.key()
        )),
        _ => Err(format!(
            "there is no section {key:?}; put each entry under one of {}",
            Section::iter().map(Section::key).join(", ")
        )),
    }
}

fn parse_name(section: Section, input: &str) -> Result<String, String> {
    let to_canonical = |text| {
        Name::parse(section.name_form(), text)
            .map(Name::into_string)
            .map_err(|error| error.to_string())
    };
    if section != Section::Resources(Collection::Objects) {
        return to_canonical(input);
    }
    let (connector, path) = input
        .split_once('/')
        .ok_or("an object's name is CONNECTOR/PATH")?;
    let name = resolve_object_name(
        &to_canonical(connector)?,
        format!("/{}", percent_encode(path)).as_bytes(),
    );
    name.ok_or_else(|| "a path has no . or .. segment".into())
}

fn parse_value(section: Section, node: &Node<'_>) -> Result<Value, ParseError> {
    let make_error = |cause: &dyn ToString| ParseError(node.offset, cause.to_string());
    match (section, &node.value) {
        (Section::Routes(kind), NodeValue::Text(text)) => Ok(Target::parse(kind, text)
            .map_err(|error| make_error(&error))?
            .to_string()
            .into()),
        (Section::Routes(_), _) => Err(make_error(
            &"the target must be a string, such as \"10.0.0.5\"",
        )),
        (Section::Resources(Collection::Objects), NodeValue::Table(fields)) => {
            if let Some((key, node)) = fields
                .iter()
                .find(|(key, _)| !OBJECT_FIELDS.contains(&&**key))
            {
                return Err(ParseError(
                    node.offset,
                    format!(
                        "unknown field {key:?}; an object has {}",
                        OBJECT_FIELDS.join(", ")
                    ),
                ));
            }
            // The node checks `body`. The other two are strings in a `BatchOperation`.
            let is_string = |node: &Node<'_>| {
                matches!(
                    node.value,
                    NodeValue::Text(_) | NodeValue::Scalar(Value::Null)
                )
            };
            if let Some((key, node)) = fields
                .iter()
                .find(|(key, node)| key != "body" && !is_string(node))
            {
                return Err(ParseError(node.offset, format!("{key} must be a string")));
            }
            node.to_json()
        }
        (Section::Resources(_), NodeValue::Table(_)) => node.to_json(),
        (Section::Resources(_), _) => Err(make_error(
            &"it must be a table of fields; `waypost export` shows the form",
        )),
    }
}
