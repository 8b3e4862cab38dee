//! Splits an inline command, the form that people type into telnet.

use super::syntax::ProtocolError;

pub fn split(mut line: &[u8]) -> Result<Vec<Vec<u8>>, ProtocolError> {
    let mut words = Vec::new();
    loop {
        line = line.trim_ascii_start();
        if line.is_empty() {
            return Ok(words);
        }
        let mut word = Vec::new();
        while let [byte, rest @ ..] = line {
            line = rest;
            match byte {
                b' ' | b'\t' | b'\r' | b'\n' => break,
                b'"' | b'\'' => {
                    line = quoted(line, *byte, &mut word)
                        .ok_or_else(|| ProtocolError::new("unbalanced quotes in request"))?;
                    break;
                }
                _ => word.push(*byte),
            }
        }
        words.push(word);
    }
}

/// Reads up to the closing quote, which must end the word, and returns what follows it.
fn quoted<'a>(mut line: &'a [u8], quote: u8, word: &mut Vec<u8>) -> Option<&'a [u8]> {
    let hex = |digit: &u8| char::from(*digit).to_digit(16).map(|value| value as u8);
    loop {
        let (byte, rest) = match (quote, line) {
            (_, [closing, rest @ ..]) if *closing == quote => {
                return rest.first().is_none_or(u8::is_ascii_whitespace).then_some(rest);
            }
            (b'"', [b'\\', b'x', high, low, rest @ ..]) if hex(high).and(hex(low)).is_some() => {
                (hex(high)? << 4 | hex(low)?, rest)
            }
            (b'"', [b'\\', escaped, rest @ ..]) => match escaped {
                b'n' => (b'\n', rest),
                b'r' => (b'\r', rest),
                b't' => (b'\t', rest),
                b'b' => (0x08, rest),
                b'a' => (0x07, rest),
                other => (*other, rest),
            },
            (b'\'', [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [byte, rest @ ..]) => (*byte, rest),
            (_, []) => return None,
        };
        word.push(byte);
        line = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn quotes_and_escapes() {
        let words = split(br#" set "a\x41\n b" 'it\'s' "" "#).unwrap();
        assert_eq!(words, [&b"set"[..], b"aA\n b", b"it's", b""]);
        assert!(split(br#"get "a"b"#).is_err());
        assert!(split(br#"get "a"#).is_err());
    }
}
