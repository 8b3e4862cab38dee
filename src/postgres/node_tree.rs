//! What an expression uses, according to the tree that Postgres has made of it. No I/O.
//!
//! A tree's text is nodes such as `{FUNCEXPR :funcid 1299 :args <> :location 7}`. Only a few fields
//! are read, and these have the same names in every supported version.

/// The type of CURRENT_USER and its kin. Every other keyword of that class tells the time.
const NAME_TYPE: u32 = 19;

/// Dates and timestamps, and their arrays, ranges and multiranges.
const TIME_TYPES: [u32; 16] = [
    1082, 1083, 1114, 1184, 1266, 1115, 1182, 1183, 1185, 1270, 3908, 3910, 3912, 4533, 4534, 4535,
];

/// As input to those types, these stand for the time at which they are read.
const TIME_WORDS: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];

#[derive(Debug, Default)]
pub struct Uses {
    /// Tables and views, once for each mention.
    pub relations: Vec<u32>,
    /// Also those behind operators and casts.
    pub functions: Vec<u32>,
    /// It reads the clock without a function, as CURRENT_DATE and `'today'::date` do.
    pub clock: bool,
}

impl Uses {
    /// `sql` is the text that the tree stands for.
    pub fn of(tree: &str, sql: &str) -> Self {
        let is_separator = |c: char| c.is_whitespace() || matches!(c, '{' | '}' | '(' | ')');
        let tokens: Vec<_> = tree.split(is_separator).filter(|token| !token.is_empty()).collect();
        let mut uses = Self::default();
        let (mut in_keyword, mut in_time_literal) = (false, false);
        for (at, &token) in tokens.iter().enumerate() {
            let number = tokens.get(at + 1).and_then(|value| value.parse::<u32>().ok());
            let is_time_type = number.is_some_and(|oid| TIME_TYPES.contains(&oid));
            match token {
                ":funcid" | ":opfuncid" | ":aggfnoid" | ":winfnoid" => {
                    uses.functions.extend(number)
                }
                ":relid" if tokens[..at].ends_with(&[":rtekind", "0"]) => {
                    uses.relations.extend(number)
                }
                "SQLVALUEFUNCTION" => in_keyword = true,
                ":type" if in_keyword => {
                    uses.clock |= number != Some(NAME_TYPE);
                    in_keyword = false;
                }
                // The tree has a literal only as the value that it had just now.
                ":consttype" => in_time_literal = is_time_type,
                ":location" if in_time_literal => {
                    let rest = number.and_then(|start| sql.get(start as usize..));
                    uses.clock |=
                        rest.and_then(|rest| literals(rest).next()).is_some_and(names_a_time);
                    in_time_literal = false;
                }
                // A cast from text, as in `'now'::text::timestamp`.
                ":resulttype" if is_time_type => uses.clock |= literals(sql).any(names_a_time),
                _ => {}
            }
        }
        uses
    }
}

fn literals(sql: &str) -> impl Iterator<Item = &str> {
    sql.split("$$").flat_map(|part| part.split('\'')).skip(1).step_by(2)
}

fn names_a_time(literal: &str) -> bool {
    let mut words = literal.split(|c: char| !c.is_ascii_alphabetic());
    words.any(|word| TIME_WORDS.iter().any(|time| word.eq_ignore_ascii_case(time)))
}
