//! Helpers for formatting error messages.

/// Translates serde's name for an `expected` type for users. `record` is the input format's term
/// for a struct.
pub fn describe_type<'a>(expected: &'a str, record: &'a str) -> &'a str {
    match expected {
        "u16" => "a whole number up to 65535",
        "u32" => "a whole number up to 4294967295",
        "u64" => "a whole number, 0 or more",
        "f64" => "a number",
        "a nonzero u16" => "a number from 1 to 65535",
        "a nonzero u32" => "a whole number, 1 or more",
        "path string" => "a path in quotes",
        "a sequence" => "a list",
        _ if expected.starts_with("struct ") => record,
        _ => expected,
    }
}

/// Returns `text` without its middle, if it is too long to quote.
pub fn truncate_middle(text: &str) -> String {
    const END_BYTES: usize = 300;
    if text.len() <= 3 * END_BYTES {
        return text.to_owned();
    }
    let [start, end] = [END_BYTES, text.len() - END_BYTES].map(|at| text.floor_char_boundary(at));
    format!("{}…{}", &text[..start], &text[end..])
}

/// Returns a suffix for a syntax error message if the line at `offset` has a Unicode character that
/// resembles an ASCII quote or space. Otherwise returns an empty string.
pub fn get_confusable_hint(text: &str, offset: usize) -> &'static str {
    let before = &text[..text.floor_char_boundary(offset)];
    let line = &text[before.rfind('\n').map_or(0, |end| end + 1)..];
    let hint = |c: char| match c {
        '“' | '”' | '„' | '‘' | '’' => {
            Some("; the line has curly quotes, so retype them")
        }
        _ if c.is_ascii() => None,
        _ if c.is_whitespace() || c == '\u{200b}' => {
            Some("; the line has a non-breaking or invisible space, so retype its spaces")
        }
        _ => None,
    };
    let mut characters = line.chars().take_while(|&c| c != '\n');
    characters.find_map(hint).unwrap_or_default()
}
