//! How the file names keys: a map's `key`, and `plain_keys`.

use serde::{Deserialize, Serialize};

use crate::glob;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Segment {
    Literal(String),
    /// `<name>`
    Column(String),
    /// `<name...>`
    ColumnWithColons(String),
}

impl Segment {
    pub fn column(&self) -> Option<&str> {
        match self {
            Self::Column(name) | Self::ColumnWithColons(name) => Some(name),
            Self::Literal(_) => None,
        }
    }
}

pub fn parse_pattern(key: &str) -> Result<Vec<Segment>, String> {
    let unpaired = || format!("{key:?} has an unpaired < or >; write each column as <name>");
    let mut pattern = Vec::new();
    let mut rest = key;
    while let Some((literal, after)) = rest.split_once('<') {
        let (placeholder, after) = after.split_once('>').ok_or_else(unpaired)?;
        if literal.contains('>') || placeholder.contains('<') {
            return Err(unpaired());
        }
        let (column, segment) = match placeholder.strip_suffix("...") {
            Some(column) => (column, Segment::ColumnWithColons(column.to_owned())),
            None => (placeholder, Segment::Column(placeholder.to_owned())),
        };
        if column.is_empty() {
            return Err(format!("{key:?} has an empty <>; put a column's name in it"));
        }
        if pattern.iter().filter_map(Segment::column).any(|earlier| earlier == column) {
            return Err(format!("{key:?} has <{column}> twice; use each column once"));
        }
        if !literal.is_empty() {
            pattern.push(parse_literal(key, literal)?);
        } else if !pattern.is_empty() {
            return Err(format!("{key:?} has adjacent columns; put a separator such as : between"));
        }
        pattern.push(segment);
        rest = after;
    }
    if rest.contains('>') {
        return Err(unpaired());
    }
    if !rest.is_empty() {
        pattern.push(parse_literal(key, rest)?);
    }
    if pattern.iter().all(|segment| segment.column().is_none()) {
        return Err(format!("{key:?} names no column; add a placeholder, as in \"user:<id>\""));
    }
    Ok(pattern)
}

/// A bare star is nearly always meant as a wildcard, and the map would then match nothing.
fn parse_literal(key: &str, text: &str) -> Result<Segment, String> {
    if text.replace("\\*", "").replace("[*]", "").contains('*') {
        return Err(format!(
            "{key:?} has a bare *, which is no wildcard here; put a column in its place, as \
             <name>, or as <name...> if its text may hold ':'. For a real star, write '\\*'"
        ));
    }
    Ok(Segment::Literal(text.replace("\\*", "*")))
}

/// Globs of keys that no map takes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlainKeys(Vec<String>);

impl PlainKeys {
    pub fn new(mut globs: Vec<String>) -> Self {
        globs.sort();
        globs.dedup();
        Self(globs)
    }

    #[inline]
    pub fn contains(&self, key: &[u8]) -> bool {
        self.0.iter().any(|glob| glob::matches(glob.as_bytes(), key))
    }

    pub fn globs(&self) -> &[String] {
        &self.0
    }

    pub(super) fn with_all_under(&self, prefix: &str) -> Self {
        Self::new([&self.0[..], &[glob::escape(prefix) + "*"]].concat())
    }

    /// Leaves out globs that start unlike the pattern, so that they cost its map nothing.
    pub(super) fn near(&self, pattern: &[Segment]) -> Self {
        let prefix = match pattern.first() {
            Some(Segment::Literal(prefix)) => prefix,
            _ => "",
        };
        let may_overlap = |glob: &&String| {
            let start = glob.split(['*', '?', '[', '\\']).next().unwrap_or_default();
            start.starts_with(prefix) || prefix.starts_with(start)
        };
        Self(self.0.iter().filter(may_overlap).cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dots_and_stars_are_read() {
        let expected = [Segment::Literal("a*[*]:".into()), Segment::ColumnWithColons("b".into())];
        assert_eq!(parse_pattern("a\\*[*]:<b...>").unwrap(), expected);
    }

    #[test]
    fn a_map_keeps_the_globs_that_may_match_its_keys() {
        let all = ["*:lock", "s?ss:x", "sess:*:lock", "session:*", "user:*"];
        let all = PlainKeys::new(all.map(String::from).into());
        let near = all.near(&parse_pattern("sess:<sid>").unwrap());
        assert_eq!(near.globs(), ["*:lock", "s?ss:x", "sess:*:lock"]);
        assert_eq!(all.near(&parse_pattern("<sid>").unwrap()), all);
    }
}
