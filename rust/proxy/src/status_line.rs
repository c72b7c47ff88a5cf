//! Checks the start of an origin's response before nginx parses it. nginx relays anything that is not
//! HTTP as HTTP/0.9, and takes most informational responses for the final one.

const VERSION_PREFIX: &[u8] = b"HTTP/1.";
const SWITCHING_PROTOCOLS: u16 = 101;

#[derive(Debug, PartialEq, Eq)]
pub enum ResponseStart {
    Incomplete,
    /// An informational response of this many bytes.
    Informational(usize),
    Final,
    Invalid(&'static str),
}

/// Accepts a subset of what nginx does. `line` excludes the line feed.
#[inline]
fn parse_status(line: &[u8]) -> Option<u16> {
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let [b'0'..=b'9', b' ', rest @ ..] = line.strip_prefix(VERSION_PREFIX)? else {
        return None;
    };
    let space_count = rest.iter().take_while(|&&byte| byte == b' ').count();
    let (digits, reason) = rest[space_count..].split_first_chunk::<3>()?;
    // IIS sends codes such as 403.1.
    let is_valid = matches!(digits, [b'1'..=b'9', b'0'..=b'9', b'0'..=b'9'])
        && matches!(reason.first(), None | Some(b' ' | b'.'))
        && !reason.contains(&b'\r');
    is_valid.then(|| (digits.iter()).fold(0, |status, digit| status * 10 + u16::from(digit - b'0')))
}

/// `bytes` is all that has been received. `is_upgrade` is whether the request asked for a WebSocket.
#[inline]
pub fn parse_response_start(bytes: &[u8], is_upgrade: bool) -> ResponseStart {
    const NOT_HTTP: ResponseStart = ResponseStart::Invalid("no valid HTTP status line");
    let Some(line_length) = bytes.iter().position(|&byte| byte == b'\n') else {
        let is_prefix = bytes.iter().zip(VERSION_PREFIX).all(|(a, b)| a == b);
        return if is_prefix {
            ResponseStart::Incomplete
        } else {
            NOT_HTTP
        };
    };
    match parse_status(&bytes[..line_length]) {
        None => NOT_HTTP,
        Some(SWITCHING_PROTOCOLS) if !is_upgrade => {
            ResponseStart::Invalid("101 to a request that is no WebSocket handshake")
        }
        Some(SWITCHING_PROTOCOLS | 200..) => ResponseStart::Final,
        Some(_) => {
            let mut length = 0;
            let is_complete = bytes.split_inclusive(|&byte| byte == b'\n').any(|line| {
                length += line.len();
                matches!(line, b"\r\n" | b"\n")
            });
            match is_complete {
                true => ResponseStart::Informational(length),
                false => ResponseStart::Incomplete,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_prefix_of_a_valid_head_is_incomplete() {
        for (head, expected) in [
            ("HTTP/1.1 200 OK\r\n", ResponseStart::Final),
            ("HTTP/1.0  404\n", ResponseStart::Final),
            ("HTTP/1.1 403.1 Forbidden\r\n", ResponseStart::Final),
            ("HTTP/1.1 101 Switching\r\n", ResponseStart::Final),
            (
                "HTTP/1.1 103 Hints\r\nLink: x\r\n\r\n",
                ResponseStart::Informational(31),
            ),
        ] {
            assert_eq!(parse_response_start(head.as_bytes(), true), expected);
            for length in 0..head.len() {
                let start = parse_response_start(&head.as_bytes()[..length], true);
                assert_eq!(start, ResponseStart::Incomplete, "{:?}", &head[..length]);
            }
        }
    }

    #[test]
    fn anything_else_is_invalid() {
        for text in [
            "HTTP/1.1 OK\r\n",
            "HTTP/1.1 20 OK\r\n",
            "HTTP/1.1 2000\r\n",
            "HTTP/1.1 099 Low\r\n",
            "HTTP/1.1 200 O\rK\r\n",
            "HTTP/1.1 101 Switching\r\n",
            "\r\nHTTP/1.1 200 OK\r\n",
            "<html>",
        ] {
            let start = parse_response_start(text.as_bytes(), false);
            assert!(matches!(start, ResponseStart::Invalid(_)), "{text:?}");
        }
    }
}
