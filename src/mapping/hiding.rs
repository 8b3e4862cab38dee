//! Finds maps that no key can reach, because an earlier map takes them all.

use std::sync::Arc;

use super::key_type::KeyType;
use super::pattern::{Pattern, Placeholder};
use super::route::{Dependent, Route};

/// Gives each hidden map a fault. Only maps whose column types are known can be judged.
pub fn refuse_hidden_maps(routes: &mut [Route], dependents: &mut Vec<Dependent>) {
    for nth in 0..routes.len() {
        let (earlier, route) = (&routes[..nth], &routes[nth]);
        let Ok(map) = &route.map else { continue };
        let hides = |other: &&Route| other.map.is_ok() && covers(&other.pattern, &route.pattern);
        let Some(Route { config: hider, .. }) = earlier.iter().find(hides) else { continue };
        dependents.retain(|dependent| !Arc::ptr_eq(&dependent.map, map));
        routes[nth].map = Err(format!(
            "{}: map '{}': it is hidden by the earlier map '{}' at {}, which takes all its keys; \
             put this map first, or change one of the keys",
            route.config.origin, route.config.key, hider.key, hider.origin
        ));
    }
}

/// Whether `wide` is sure to match every key of `narrow`, in its normal form.
pub fn covers(wide: &Pattern, narrow: &Pattern) -> bool {
    if !narrow.prefix().starts_with(wide.prefix()) {
        return false;
    }
    let (wide, narrow) = (pieces(wide), pieces(narrow));
    // Which lengths of `narrow` the pieces of `wide` so far can match.
    let mut ends = vec![0];
    for piece in &wide {
        let reaches = |&end: &usize| {
            ends.iter().any(|&start| start < end && piece.takes(&narrow[start..end]))
                || ends.contains(&end) && piece.takes(&[])
        };
        ends = (0..=narrow.len()).filter(reaches).collect();
    }
    ends.contains(&narrow.len())
}

#[derive(Clone, Copy)]
enum Piece<'a> {
    Character(char),
    Value(&'a Placeholder),
}

fn pieces(pattern: &Pattern) -> Vec<Piece<'_>> {
    let mut pieces: Vec<_> = pattern.prefix().chars().map(Piece::Character).collect();
    for placeholder in &pattern.placeholders {
        pieces.push(Piece::Value(placeholder));
        pieces.extend(placeholder.followed_by.chars().map(Piece::Character));
    }
    pieces
}

impl Piece<'_> {
    /// Whether it matches whatever `run` does.
    fn takes(self, run: &[Piece]) -> bool {
        let placeholder = match self {
            Piece::Character(own) => return matches!(run, [Piece::Character(c)] if *c == own),
            Piece::Value(placeholder) => placeholder,
        };
        let accepts = |text: &str| placeholder.key_type.normalise(text.as_bytes()).is_some();
        match (&placeholder.key_type, run) {
            (KeyType::Text { max_chars }, _) => {
                let longest = run.iter().map(|piece| piece.longest()).sum::<Option<usize>>();
                let fits = max_chars.is_none_or(|max| longest.is_some_and(|length| length <= max));
                fits && !(placeholder.stops_at_colon && run.iter().any(|p| p.may_hold_colon()))
            }
            (own, [Piece::Value(other)]) => match (own, &other.key_type) {
                (KeyType::Integer { max }, KeyType::Integer { max: other }) => max >= other,
                (_, KeyType::Enum(labels)) => labels.iter().all(|label| accepts(label)),
                (own, other) => own == other,
            },
            _ => {
                let text: Option<String> = run.iter().map(|piece| piece.character()).collect();
                text.is_some_and(|text| accepts(&text))
            }
        }
    }

    fn character(self) -> Option<char> {
        match self {
            Piece::Character(character) => Some(character),
            Piece::Value(_) => None,
        }
    }

    /// In characters, or `None` if there is no limit.
    fn longest(self) -> Option<usize> {
        let Piece::Value(placeholder) = self else { return Some(1) };
        match &placeholder.key_type {
            KeyType::Integer { max } => Some((-max - 1).to_string().len()),
            KeyType::Text { max_chars } => *max_chars,
            KeyType::Uuid => Some(uuid::fmt::Hyphenated::LENGTH),
            KeyType::Date => Some("2027-01-04".len()),
            KeyType::Boolean => Some(1),
            KeyType::Enum(labels) => labels.iter().map(|label| label.chars().count()).max(),
            KeyType::Unknown => None,
        }
    }

    fn may_hold_colon(self) -> bool {
        match self {
            Piece::Character(character) => character == ':',
            Piece::Value(placeholder) => match &placeholder.key_type {
                KeyType::Enum(labels) => labels.iter().any(|label| label.contains(':')),
                other => other.is_text() && !placeholder.stops_at_colon,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::covers;
    use crate::mapping::pattern::tests::pattern;

    #[test]
    fn the_wider_of_two_patterns_covers_the_other() {
        for (wide, narrow) in [
            ("u:<text>", "u:<int>"),
            ("u:<int>", "u:<small>"),
            ("u:<text...>", "u:<text>"),
            ("u:<text...>", "u:email:<text>"),
            ("u:<text>", "u:x<uuid>-<date>"),
            ("u:<short>", "u:<small>"),
            ("u:<int>:<text>", "u:7:<text>"),
            ("<text>:<int>", "u:<int>"),
            ("u:<a|b>", "u:<a>"),
        ] {
            assert!(covers(&pattern(wide), &pattern(narrow)), "{wide} {narrow}");
            assert!(!covers(&pattern(narrow), &pattern(wide)), "{narrow} {wide}");
        }
    }

    #[test]
    fn patterns_that_only_overlap_cover_neither_way() {
        for (one, other) in [
            ("u:<text>", "u:email:<text>"),
            ("u:<short>", "u:<int>"),
            ("u:<int>", "u:<uuid>"),
            ("u:<text>", "u:<a|b:c>"),
            ("u:<text>:a", "u:a:<text>"),
        ] {
            assert!(!covers(&pattern(one), &pattern(other)), "{one} {other}");
            assert!(!covers(&pattern(other), &pattern(one)), "{other} {one}");
        }
    }
}
