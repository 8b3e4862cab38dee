//! Key patterns such as `order:<shop>:<id>`.

use std::borrow::Cow;

use super::key_type::KeyType;
use crate::config::Segment;
use crate::glob;

#[derive(Clone, Debug)]
pub struct Pattern {
    prefix: String,
    placeholders: Vec<Placeholder>,
}

#[derive(Clone, Debug)]
struct Placeholder {
    key_type: KeyType,
    followed_by: String,
}

impl Pattern {
    /// `types` has one entry for each placeholder, in order.
    pub fn new(segments: &[Segment], types: impl IntoIterator<Item = KeyType>) -> Self {
        let mut pattern = Self { prefix: String::new(), placeholders: Vec::new() };
        let mut types = types.into_iter();
        for segment in segments {
            match (segment, pattern.placeholders.last_mut()) {
                (Segment::Literal(text), None) => pattern.prefix.push_str(text),
                (Segment::Literal(text), Some(last)) => last.followed_by.push_str(text),
                (Segment::Column(_), _) => pattern.placeholders.push(Placeholder {
                    key_type: types.next().unwrap_or(KeyType::Unknown),
                    followed_by: String::new(),
                }),
            }
        }
        pattern
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The name under which `key`'s row is cached, or `None` if the key does not match.
    #[inline]
    pub fn normalise<'a>(&self, key: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let mut respelled = false;
        self.walk(key, |value| respelled |= matches!(value, Cow::Owned(_)))?;
        if !respelled {
            return Some(key.into());
        }
        self.render(&self.values(key)?).map(Cow::Owned)
    }

    /// The value of each placeholder, as Postgres spells it.
    pub fn values<'a>(&self, key: &'a [u8]) -> Option<Vec<Cow<'a, [u8]>>> {
        let mut values = Vec::with_capacity(self.placeholders.len());
        self.walk(key, |value| values.push(value))?;
        Some(values)
    }

    /// The key of a row, or `None` if no key leads to it: a value may hold the separator.
    pub fn render(&self, values: &[impl AsRef<[u8]>]) -> Option<Vec<u8>> {
        let mut key = self.prefix.clone().into_bytes();
        for (placeholder, value) in self.placeholders.iter().zip(values) {
            key.extend_from_slice(value.as_ref());
            key.extend_from_slice(placeholder.followed_by.as_bytes());
        }
        let (mut expected, mut same) = (values.iter(), true);
        self.walk(&key, |value| same &= expected.next().is_some_and(|e| e.as_ref() == &*value))?;
        same.then_some(key)
    }

    /// A SCAN pattern that covers every key of this one.
    pub fn glob(&self) -> String {
        let rest = self.placeholders.iter().map(|p| format!("*{}", glob::escape(&p.followed_by)));
        glob::escape(&self.prefix) + &rest.collect::<String>()
    }

    /// Names the set of keys that match, whatever their columns are called.
    pub fn signature(&self) -> String {
        let part = |p: &Placeholder| format!("<{}>{}", p.key_type.name(), p.followed_by);
        self.prefix.clone() + &self.placeholders.iter().map(part).collect::<String>()
    }

    #[inline]
    fn walk<'a>(&self, key: &'a [u8], mut visit: impl FnMut(Cow<'a, [u8]>)) -> Option<()> {
        let mut rest = key.get(self.prefix.len()..).filter(|_| starts(key, &self.prefix))?;
        let (last, inner) = self.placeholders.split_last()?;
        for Placeholder { key_type, followed_by } in inner {
            // A separator may also occur inside a value, as "-" does in a UUID or a date.
            let ends = memchr::memmem::find_iter(rest, followed_by.as_bytes());
            let (end, value) =
                ends.take(6).find_map(|end| Some((end, key_type.normalise(&rest[..end])?)))?;
            visit(value);
            rest = &rest[end + followed_by.len()..];
        }
        let (value, end) = rest.split_at(rest.len().checked_sub(last.followed_by.len())?);
        visit(last.key_type.normalise(value).filter(|_| starts(end, &last.followed_by))?);
        Some(())
    }
}

/// On some processors `memcmp` takes a hundred nanoseconds to compare with an empty string.
#[inline]
fn starts(text: &[u8], literal: &str) -> bool {
    literal.is_empty() || text.starts_with(literal.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: KeyType = KeyType::Text { max_chars: None };

    fn pair(separator: &str, types: [KeyType; 2]) -> Pattern {
        let column = || Segment::Column("c".into());
        let literal = |text: &str| Segment::Literal(text.into());
        Pattern::new(&[literal("k:"), column(), literal(separator), column()], types)
    }

    #[test]
    fn a_last_text_placeholder_takes_the_rest() {
        let pattern = pair(":", [KeyType::Integer { max: 99 }, TEXT]);
        assert_eq!(pattern.normalise(b"k:07:a:b").as_deref(), Some(&b"k:7:a:b"[..]));
        assert_eq!(pattern.normalise(b"k:x:a"), None);
    }

    #[test]
    fn a_row_whose_key_would_lead_elsewhere_has_none() {
        let pattern = pair(":", [TEXT, TEXT]);
        assert_eq!(pattern.render(&["a", "b:c"]), Some(b"k:a:b:c".to_vec()));
        assert_eq!(pattern.render(&["a:b", "c"]), None);
    }

    #[test]
    fn a_separator_may_occur_inside_a_typed_value() {
        let pattern = pair("-", [KeyType::Date, KeyType::Integer { max: 99 }]);
        assert_eq!(pattern.values(b"k:2027-01-04--5").unwrap(), [&b"2027-01-04"[..], b"-5"]);
    }
}
