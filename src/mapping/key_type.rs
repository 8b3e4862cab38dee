//! Which texts are values of a key column, and the one spelling of each.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::table::{Column, oid};
use crate::resp::parse_integer;

/// A type whose equality the proxy can reproduce without asking Postgres.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyType {
    Integer {
        max: i64,
    },
    Text {
        max_chars: Option<usize>,
    },
    Uuid,
    Date,
    Boolean,
    Enum(Vec<String>),
    /// Stands in until the catalog has been read.
    Unknown,
}

impl KeyType {
    pub fn of(column: &Column) -> Option<Self> {
        if let Some(max) = column.integer_max() {
            return Some(Self::Integer { max });
        }
        match column.base_oid {
            // A length modifier counts the value's four-byte header.
            oid::TEXT | oid::VARCHAR if column.deterministic => {
                Some(Self::Text { max_chars: usize::try_from(column.modifier - 4).ok() })
            }
            oid::UUID => Some(Self::Uuid),
            oid::DATE => Some(Self::Date),
            oid::BOOL => Some(Self::Boolean),
            _ => column.enum_labels.clone().map(Self::Enum),
        }
    }

    /// Whether it is text, or may turn out to be.
    pub fn is_text(&self) -> bool {
        matches!(self, Self::Text { .. } | Self::Unknown)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Integer { .. } => "integer",
            Self::Text { .. } => "text",
            Self::Uuid => "uuid",
            Self::Date => "date",
            Self::Boolean => "boolean",
            Self::Enum(_) => "enum",
            Self::Unknown => "unknown",
        }
    }

    /// Postgres's spelling of `text`, or `None` if the column cannot hold it.
    #[inline]
    pub fn normalise<'a>(&self, text: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let unchanged = Cow::Borrowed(text);
        let utf8 = || std::str::from_utf8(text).ok();
        match self {
            Self::Integer { max } => {
                let (value, spelling) = match parse_integer(text) {
                    Some(value) => (value, unchanged),
                    None => {
                        let value: i64 = utf8()?.parse().ok()?;
                        (value, value.to_string().into_bytes().into())
                    }
                };
                (-max - 1..=*max).contains(&value).then_some(spelling)
            }
            Self::Text { max_chars } => {
                let text = utf8().filter(|text| !text.contains('\0'))?;
                let fits = |max| text.len() <= max || text.chars().count() <= max;
                max_chars.is_none_or(fits).then_some(unchanged)
            }
            Self::Uuid => {
                let mut buffer = uuid::Uuid::encode_buffer();
                let uuid = uuid::Uuid::try_parse_ascii(text).ok()?;
                Some(respelled(text, uuid.hyphenated().encode_lower(&mut buffer).as_bytes()))
            }
            Self::Date => is_iso_date(text).then_some(unchanged),
            Self::Boolean => match text.to_ascii_lowercase().as_slice() {
                b"t" | b"true" | b"1" => Some(respelled(text, b"t")),
                b"f" | b"false" | b"0" => Some(respelled(text, b"f")),
                _ => None,
            },
            Self::Enum(labels) => labels.iter().any(|l| l.as_bytes() == text).then_some(unchanged),
            Self::Unknown => Some(unchanged),
        }
    }
}

fn respelled<'a>(text: &'a [u8], spelling: &[u8]) -> Cow<'a, [u8]> {
    if text == spelling { text.into() } else { spelling.to_vec().into() }
}

fn is_iso_date(text: &[u8]) -> bool {
    let [y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1] = *text else {
        return false;
    };
    let number = |digits: &[u8]| {
        digits.iter().try_fold(0, |sum, &digit| Some(sum * 10 + char::from(digit).to_digit(10)?))
    };
    let (Some(year @ 1..), Some(month @ 1..=12), Some(day @ 1..)) =
        (number(&[y0, y1, y2, y3]), number(&[m0, m1]), number(&[d0, d1]))
    else {
        return false;
    };
    let leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    day <= match month {
        2 => 28 + u32::from(leap),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}

#[cfg(test)]
mod tests {
    use super::KeyType;

    #[test]
    fn each_value_has_one_spelling() {
        let small = KeyType::Integer { max: i16::MAX.into() };
        let short = KeyType::Text { max_chars: Some(2) };
        let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
        for (key_type, text, spelling) in [
            (&small, "007", Some("7")),
            (&small, "+7", Some("7")),
            (&small, "-0", Some("0")),
            (&small, "-32768", Some("-32768")),
            (&small, "32768", None),
            (&small, "7:lock", None),
            (&short, "éé", Some("éé")),
            (&short, "abc", None),
            (&short, "a\0", None),
            (&KeyType::Uuid, &uuid.to_uppercase(), Some(uuid)),
            (&KeyType::Date, "2024-02-29", Some("2024-02-29")),
            (&KeyType::Date, "2100-02-29", None),
            (&KeyType::Boolean, "TRUE", Some("t")),
        ] {
            let found = key_type.normalise(text.as_bytes());
            assert_eq!(found.as_deref(), spelling.map(str::as_bytes), "{text}");
        }
    }
}
