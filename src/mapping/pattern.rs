//! Key patterns such as `order:<shop>:<id>`.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::key_type::KeyType;
use crate::config::Segment;
use crate::glob;

/// Bounds the bytes looked at to place the separators of one key, however many it has.
const SEARCH_BUDGET: usize = 1 << 20;
const FEWEST_TRIES: usize = 32;

/// Claims in Redis hold this as JSON, so its fields' names are a format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pattern {
    prefix: String,
    pub(super) placeholders: Vec<Placeholder>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Placeholder {
    pub key_type: KeyType,
    pub stops_at_colon: bool,
    pub followed_by: String,
}

/// The rules that a key is read by.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rules {
    AsWritten,
    /// As if each `<name>` were `<name...>`.
    AcrossColons,
    /// Those of the first release: across colons, and each value ends at the first place it can.
    FirstRelease,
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
                (Segment::Column(_) | Segment::ColumnWithColons(_), _) => {
                    let key_type = types.next().unwrap_or(KeyType::Unknown);
                    let stops_at_colon =
                        key_type.is_text() && matches!(segment, Segment::Column(_));
                    let followed_by = String::new();
                    pattern.placeholders.push(Placeholder {
                        key_type,
                        stops_at_colon,
                        followed_by,
                    });
                }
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
        self.walk(key, Rules::AsWritten, |value| respelled |= matches!(value, Cow::Owned(_)))?;
        if !respelled {
            return Some(key.into());
        }
        self.render(&self.values(key)?).map(Cow::Owned)
    }

    /// Whether some text placeholder stops at a `:`.
    #[inline]
    pub fn stops_at_colons(&self) -> bool {
        self.placeholders.iter().any(|placeholder| placeholder.stops_at_colon)
    }

    /// Whether `key` would match if each `<name>` were `<name...>`.
    #[inline]
    pub fn matches_across_colons(&self, key: &[u8]) -> bool {
        self.walk(key, Rules::AcrossColons, drop).is_some()
    }

    pub fn matched_in_first_release(&self, key: &[u8]) -> bool {
        self.walk(key, Rules::FirstRelease, drop).is_some()
    }

    /// Whether it may match a key that it did not in the first release, as `<slug>-<id>` does
    /// `a-b-7`.
    pub fn matches_more_than_first_release(&self) -> bool {
        self.placeholders.iter().rev().skip(1).any(|placeholder| {
            placeholder.key_type.is_text()
                && !(placeholder.stops_at_colon && placeholder.followed_by.contains(':'))
        })
    }

    /// The value of each placeholder, as Postgres spells it. A key that matches only across colons
    /// has values too, since a write may have been queued under it.
    pub fn values<'a>(&self, key: &'a [u8]) -> Option<Vec<Cow<'a, [u8]>>> {
        let mut values = Vec::with_capacity(self.placeholders.len());
        self.walk(key, Rules::AsWritten, |value| values.push(value))
            .or_else(|| self.walk(key, Rules::AcrossColons, |value| values.push(value)))?;
        values.reverse();
        Some(values)
    }

    /// The key of a row, or `None` if no key leads to it: a value may hold the separator.
    pub fn render(&self, values: &[impl AsRef<[u8]>]) -> Option<Vec<u8>> {
        let key = self.fill_in(values);
        let (mut expected, mut same) = (values.iter().rev(), true);
        self.walk(&key, Rules::AsWritten, |value| {
            same &= expected.next().is_some_and(|expected| expected.as_ref() == &*value);
        })?;
        same.then_some(key)
    }

    /// The key that an application would build from these values, wherever it leads.
    pub fn fill_in(&self, values: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let mut key = self.prefix.clone().into_bytes();
        for (placeholder, value) in self.placeholders.iter().zip(values) {
            key.extend_from_slice(value.as_ref());
            key.extend_from_slice(placeholder.followed_by.as_bytes());
        }
        key
    }

    /// A key with some value of the right type for each placeholder.
    pub fn example(&self) -> Vec<u8> {
        let values = self.placeholders.iter().map(|placeholder| match &placeholder.key_type {
            KeyType::Uuid => "00000000-0000-0000-0000-000000000000",
            KeyType::Date => "2000-01-01",
            KeyType::Boolean => "t",
            KeyType::Enum(labels) => labels.first().map_or("", String::as_str),
            _ => "1",
        });
        self.fill_in(&values.collect::<Vec<_>>())
    }

    /// A SCAN pattern that covers every key of this one.
    pub fn glob(&self) -> String {
        let rest = self.placeholders.iter().map(|p| format!("*{}", glob::escape(&p.followed_by)));
        glob::escape(&self.prefix) + &rest.collect::<String>()
    }

    /// Its name in the ownership record, which proxies of the first release read too.
    pub fn signature(&self) -> String {
        self.spell(|placeholder| placeholder.key_type.name())
    }

    /// Names the set of keys that match, whatever their columns are called. It differs from the
    /// signature where the first release matched other keys.
    pub fn description(&self) -> String {
        self.spell(|placeholder| match placeholder.key_type {
            KeyType::Text { .. } if placeholder.stops_at_colon => "text up to a colon",
            KeyType::Text { .. } => "any text",
            _ => placeholder.key_type.name(),
        })
    }

    fn spell(&self, name: impl Fn(&Placeholder) -> &'static str) -> String {
        let part = |p: &Placeholder| format!("<{}>{}", name(p), p.followed_by);
        self.prefix.clone() + &self.placeholders.iter().map(part).collect::<String>()
    }

    /// If the whole key matches, visits its values from the last to the first.
    #[inline]
    fn walk<'a>(
        &self,
        key: &'a [u8],
        rules: Rules,
        mut visit: impl FnMut(Cow<'a, [u8]>),
    ) -> Option<()> {
        let rest = key.get(self.prefix.len()..).filter(|_| starts(key, &self.prefix))?;
        if let [only] = &self.placeholders[..] {
            return only.last_value(rest, rules).map(visit);
        }
        let mut tries = FEWEST_TRIES.max(SEARCH_BUDGET / key.len().max(1));
        search(&self.placeholders, rest, rules, &mut tries, &mut visit)
    }
}

/// A separator may also occur inside a value, as "-" does in a UUID or a slug. So each value is the
/// shortest that lets the rest of the key match.
fn search<'a>(
    placeholders: &[Placeholder],
    text: &'a [u8],
    rules: Rules,
    tries: &mut usize,
    visit: &mut impl FnMut(Cow<'a, [u8]>),
) -> Option<()> {
    let (first, later) = placeholders.split_first()?;
    if later.is_empty() {
        return first.last_value(text, rules).map(visit);
    }
    let separator = first.followed_by.as_bytes();
    for end in memchr::memchr_iter(*separator.first()?, text) {
        let Some(rest) = text[end..].strip_prefix(separator) else { continue };
        *tries = tries.checked_sub(1)?;
        let Some(value) = first.value(&text[..end], rules) else { continue };
        if search(later, rest, rules, tries, visit).is_some() {
            visit(value);
            return Some(());
        }
        if rules == Rules::FirstRelease {
            break;
        }
    }
    None
}

impl Placeholder {
    #[inline]
    fn value<'a>(&self, text: &'a [u8], rules: Rules) -> Option<Cow<'a, [u8]>> {
        if self.stops_at_colon && rules == Rules::AsWritten && text.contains(&b':') {
            return None;
        }
        self.key_type.normalise(text)
    }

    /// The value, where `text` is all that is left of the key.
    #[inline]
    fn last_value<'a>(&self, text: &'a [u8], rules: Rules) -> Option<Cow<'a, [u8]>> {
        let (value, end) = text.split_at(text.len().checked_sub(self.followed_by.len())?);
        self.value(value, rules).filter(|_| starts(end, &self.followed_by))
    }
}

/// On some processors `memcmp` takes a hundred nanoseconds to compare with an empty string.
#[inline]
fn starts(text: &[u8], literal: &str) -> bool {
    literal.is_empty() || text.starts_with(literal.as_bytes())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// A pattern whose placeholders are named for their types, as in `k:<int>:<text2...>`.
    pub fn pattern(key: &str) -> Pattern {
        let segments = crate::config::parse_pattern(key).unwrap();
        let key_type = |name: &str| match name.trim_end_matches(char::is_numeric) {
            "small" => KeyType::Integer { max: i16::MAX.into() },
            "int" => KeyType::Integer { max: i64::MAX },
            "text" => KeyType::Text { max_chars: None },
            "short" => KeyType::Text { max_chars: Some(8) },
            "uuid" => KeyType::Uuid,
            "date" => KeyType::Date,
            "bool" => KeyType::Boolean,
            _ => KeyType::Enum(name.split('|').map(str::to_owned).collect()),
        };
        Pattern::new(&segments, segments.iter().filter_map(Segment::column).map(key_type))
    }

    #[test]
    fn text_stops_at_a_colon_unless_it_has_dots() {
        let (plain, dotted) = (pattern("k:<int>:<text>"), pattern("k:<int>:<text...>"));
        assert_eq!(plain.normalise(b"k:07:a").as_deref(), Some(&b"k:7:a"[..]));
        assert_eq!(plain.normalise(b"k:07:a:b"), None);
        assert!(plain.matches_across_colons(b"k:07:a:b"));
        assert!(!plain.matches_across_colons(b"k:x:a:b"));
        assert_eq!(dotted.normalise(b"k:07:a:b").as_deref(), Some(&b"k:7:a:b"[..]));
        assert_eq!(plain.signature(), dotted.signature());
        assert_ne!(plain.description(), dotted.description());
    }

    #[test]
    fn a_row_whose_key_would_lead_elsewhere_has_none() {
        let both = pattern("k:<text...>:<text2...>");
        assert_eq!(both.render(&["a", "b:c"]), Some(b"k:a:b:c".to_vec()));
        assert_eq!(both.render(&["a:b", "c"]), None);
        assert_eq!(pattern("k:<text>").render(&["a:b"]), None);
    }

    #[test]
    fn a_separator_may_occur_inside_a_value() {
        for (key, name, values) in [
            ("k:<date>-<int>", "k:2027-01-04--5", ["2027-01-04", "-5"]),
            ("k:<text>-<int>", "k:a-b-c-d-e-f-g-h-5", ["a-b-c-d-e-f-g-h", "5"]),
            ("k:<text...>:<text2>", "k:a:b:c", ["a:b", "c"]),
            ("k:<text...>::<text2>", "k:a:::b", ["a:", "b"]),
            ("k:<text>:<text2>", "k:a:b:c", ["a", "b:c"]),
        ] {
            let found = pattern(key).values(name.as_bytes()).unwrap();
            assert_eq!(found, values.map(str::as_bytes), "{key}");
        }
        let slug = pattern("k:<text>-<int>");
        assert!(slug.matches_more_than_first_release());
        assert!(slug.matched_in_first_release(b"k:a-5"));
        assert!(!slug.matched_in_first_release(b"k:a-b-5"));
    }

    #[test]
    fn a_key_full_of_separators_is_judged_quickly() {
        let key = "-".repeat(20_000) + "x";
        assert_eq!(pattern("<text>-<text2>-<text3>-<int>").normalise(key.as_bytes()), None);
    }
}
