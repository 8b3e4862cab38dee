//! Redis's glob patterns, as in KEYS, SCAN, PSUBSCRIBE and ACL rules.

/// Takes time proportional to the two lengths multiplied, at worst.
pub fn matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    // Redis lets only a lone star match the empty string.
    if text.is_empty() {
        return matches!(pattern, b"" | b"*");
    }
    // Going back to the last star is enough: it can absorb whatever an earlier one could.
    let mut last_star = None;
    while let [byte, rest @ ..] = text {
        if let [b'*', after @ ..] = pattern {
            if after.is_empty() {
                return true;
            }
            (pattern, last_star) = (after, Some((after, rest)));
        } else if let Some(after) = match_one(pattern, *byte) {
            (pattern, text) = (after, rest);
        } else if let Some((after, retry @ [_, next_retry @ ..])) = last_star {
            (pattern, text, last_star) = (after, retry, Some((after, next_retry)));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

/// A pattern that matches `text` alone.
pub fn escape(text: &str) -> String {
    let mut pattern = String::with_capacity(text.len());
    for character in text.chars() {
        if matches!(character, '*' | '?' | '[' | ']' | '\\') {
            pattern.push('\\');
        }
        pattern.push(character);
    }
    pattern
}

/// The rest of the pattern, if its first element matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (matched, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (found, rest) = in_class(class, byte);
            (!found, rest)
        }
        [b'[', class @ ..] => in_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    matched.then_some(rest)
}

fn in_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (from, to, rest) = match class {
            [] => return (found, class),
            [b']', rest @ ..] => return (found, rest),
            [b'\\', literal, rest @ ..] => (literal, literal, rest),
            [from, b'-', to, rest @ ..] => (from, to, rest),
            [literal, rest @ ..] => (literal, literal, rest),
        };
        found |= (from.min(to)..=from.max(to)).contains(&&byte);
        class = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_classes_and_escapes() {
        for (pattern, yes, no) in [
            ("a*b*c", "aXbbYc", "aXbY"),
            ("*ab", "aab", "aba"),
            ("a**", "a", ""),
            ("h?llo", "hello", "hllo"),
            ("[z-a]x", "mx", "Mx"),
            ("[^a\\]]", "b", "]"),
            ("[ab", "b", "["),
            ("\\*\\", "*\\", "a\\"),
        ] {
            assert!(matches(pattern.as_bytes(), yes.as_bytes()), "{pattern} {yes}");
            assert!(!matches(pattern.as_bytes(), no.as_bytes()), "{pattern} {no}");
        }
        assert!(matches(escape("[a]*?\\").as_bytes(), b"[a]*?\\"));
        assert!(!matches(escape("a*").as_bytes(), b"ab"));
    }

    #[test]
    fn many_stars_finish() {
        assert!(!matches(("a*".repeat(500) + "b").as_bytes(), &[b'a'; 2000]));
    }
}
