//! Reads JSON objects that are too large to hold as a tree.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::message::get_confusable_hint;

/// A string that is copied only if it has escapes.
#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

pub fn strip_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(json)
        .trim_ascii_start()
}

pub fn parse_json_string(value: &RawValue) -> Option<Cow<'_, str>> {
    serde_json::from_str(value.get())
        .ok()
        .map(|Text(text)| text)
}

/// Visits an object's entries as written, repeated keys included, without holding them all.
pub fn for_each_entry<'a>(
    json: &'a [u8],
    visit: impl FnMut(&str, &'a RawValue),
) -> serde_json::Result<()> {
    struct Entries<F>(F);

    impl<'a, F: FnMut(&str, &'a RawValue)> Visitor<'a> for Entries<F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a JSON object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
            while let Some((Text(key), value)) = map.next_entry()? {
                self.0(&key, value);
            }
            Ok(())
        }
    }

    match strip_bom(json) {
        [] => return Err(Error::custom("it is empty")),
        // serde would quote it, and with it any private key that was encoded twice.
        [b'"', ..] => return Err(Error::custom("it is a string")),
        [0x80..=0xff, ..] => return Err(Error::custom("it must start with {, in UTF-8")),
        _ => {}
    }
    let json = strip_bom(json);
    let mut deserializer = serde_json::Deserializer::from_slice(json);
    let outcome = deserializer.deserialize_map(Entries(visit));
    outcome.and_then(|()| deserializer.end()).map_err(|error| {
        let line = json
            .split(|&byte| byte == b'\n')
            .nth(error.line().saturating_sub(1));
        // One line may be the whole of a large body, so inspect only the offending character.
        let start = error.column().saturating_sub(1);
        let found = line.and_then(|line| line.get(start..start + 3).or(line.get(start..)));
        match get_confusable_hint(&String::from_utf8_lossy(found.unwrap_or_default()), 0) {
            "" => error,
            hint => Error::custom(format_args!("{error}{hint}")),
        }
    })
}
