//! The text of the config file: TOML parsing, and line numbers for diagnostics.

use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use waypost_model::message::get_confusable_hint;
use waypost_model::name::{MapKind, Name};

use crate::diagnostic::Diagnostic;

/// The file's text, retained to find the line of a key.
pub(super) struct Source<'a>(pub &'a str);

impl<'a> Source<'a> {
    /// Parses the document, with its keys in lower case and its strings trimmed.
    pub fn parse(&self) -> Result<Spanned<DeTable<'a>>, Diagnostic> {
        // The parser's own rendering of an error quotes the line, which may hold a secret.
        let mut document = DeTable::parse(self.0).map_err(|error| {
            let start = error.span().map(|span| span.start);
            let hint = start.map_or("", |start| get_confusable_hint(self.0, start));
            Diagnostic {
                key: String::new(),
                line: start.map(|start| self.get_line_number(start)),
                message: format!("this is not valid TOML: {}{hint}", error.message()),
            }
        })?;
        self.normalize_table(document.get_mut())?;
        Ok(document)
    }

    fn normalize_table(&self, table: &mut DeTable<'_>) -> Result<(), Diagnostic> {
        for (input, mut value) in std::mem::take(table) {
            self.normalize_value(value.get_mut())?;
            let key = input.get_ref().to_ascii_lowercase();
            let normalized_key = Spanned::new(input.span(), key.clone().into());
            if table.insert(normalized_key, value).is_some() {
                return Err(Diagnostic {
                    key,
                    line: Some(self.get_line_number(input.span().start)),
                    message: "is given twice, in upper and lower case".into(),
                });
            }
        }
        Ok(())
    }

    fn normalize_value(&self, value: &mut DeValue<'_>) -> Result<(), Diagnostic> {
        match value {
            DeValue::String(text) => *text = text.trim().to_owned().into(),
            DeValue::Array(items) => items
                .iter_mut()
                .try_for_each(|item| self.normalize_value(item.get_mut()))?,
            DeValue::Table(table) => self.normalize_table(table)?,
            _ => {}
        }
        Ok(())
    }

    /// Builds a diagnostic for the dotted `key`, at its line or else at the table that lacks it.
    pub fn build_diagnostic(&self, key: &str, message: impl Into<String>) -> Diagnostic {
        let root = self
            .parse()
            .ok()
            .map(|root| DeValue::Table(root.into_inner()));
        let (mut value, mut line) = (root.as_ref(), None);
        for segment in key.split('.') {
            let found = value.and_then(|value| match segment.parse::<usize>() {
                Ok(index) => value.get(index),
                Err(_) => value.get(segment),
            });
            line = found
                .map(|found| self.get_line_number(found.span().start))
                .or(line);
            value = found.map(|found| found.get_ref());
        }
        Diagnostic {
            key: key.to_owned(),
            line,
            message: message.into(),
        }
    }

    /// Parses `text`, the value of `key`, as a DNS name.
    pub fn parse_name<'t>(&self, key: &str, text: &'t str) -> Result<Name<'t>, Diagnostic> {
        Name::parse(MapKind::Domains, text)
            .map_err(|error| self.build_diagnostic(key, error.to_string()))
    }

    pub fn get_line_number(&self, offset: usize) -> usize {
        1 + self
            .0
            .bytes()
            .take(offset)
            .filter(|&byte| byte == b'\n')
            .count()
    }
}

pub(super) fn deserialize_optional_path<'de, D: serde::Deserializer<'de>>(
    value: D,
) -> Result<Option<PathBuf>, D::Error> {
    PathBuf::deserialize(value).map(|path| (!path.as_os_str().is_empty()).then_some(path))
}
