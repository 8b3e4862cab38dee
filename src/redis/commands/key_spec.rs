//! Finds a command's keys by Redis's key specifications.

use super::has_flag;
use crate::resp::{Args, Frame, parse_integer};

/// The ACL permissions that a command needs on a key. STRLEN and its like need neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyAccess {
    pub read: bool,
    pub write: bool,
}

const READ: KeyAccess = KeyAccess { read: true, write: false };
const WRITE: KeyAccess = KeyAccess { read: false, write: true };
const BOTH: KeyAccess = KeyAccess { read: true, write: true };

#[derive(Clone, Debug)]
pub enum KeyFinder {
    /// Most commands: one key, straight after the name.
    First(KeyAccess),
    Specs(Vec<Spec>),
    // The specifications of these depend on their options.
    Set,
    Sort,
    Migrate,
}

#[derive(Clone, Debug)]
pub struct Spec {
    begin: Begin,
    extent: Extent,
    step: usize,
    access: KeyAccess,
}

#[derive(Clone, Debug)]
enum Begin {
    Index(usize),
    /// A negative `from` counts, and searches, from the end.
    AfterKeyword {
        word: String,
        from: isize,
    },
}

#[derive(Clone, Copy, Debug)]
enum Extent {
    /// A negative `last` counts from the end of the first `1 / share` of the remaining arguments.
    Range {
        last: isize,
        share: usize,
    },
    Counted {
        count_at: usize,
        first_at: usize,
    },
}

impl KeyFinder {
    pub fn first_key_read_and_written() -> Self {
        Self::First(BOTH)
    }

    pub fn parse(name: &str, specs: &[Frame]) -> Self {
        let specs: Vec<_> = specs.iter().filter_map(Spec::parse).collect();
        match (name, &specs[..]) {
            ("set", _) => Self::Set,
            ("sort", _) => Self::Sort,
            ("migrate", _) => Self::Migrate,
            // Its conditions reveal the value, though its specification does not say so.
            ("delex", _) => Self::First(BOTH),
            (
                _,
                [
                    Spec {
                        begin: Begin::Index(1),
                        extent: Extent::Range { last: 0, .. },
                        access,
                        ..
                    },
                ],
            ) => Self::First(*access),
            _ => Self::Specs(specs),
        }
    }

    #[inline]
    pub fn visit(&self, args: Args, mut visit: impl FnMut(usize, KeyAccess)) {
        match self {
            _ if args.len() < 2 => {}
            Self::First(access) => visit(1, *access),
            Self::Specs(specs) => specs.iter().for_each(|spec| spec.visit(args, &mut visit)),
            Self::Set => {
                let reveals = |at| ["get", "ifeq", "ifne"].iter().any(|word| args.is(at, word));
                visit(1, KeyAccess { read: (3..args.len()).any(reveals), write: true });
            }
            Self::Sort => {
                visit(1, READ);
                let operands = [("limit", 2), ("get", 1), ("by", 1), ("store", 1)];
                let store = options(args, 2, &operands).filter(|&at| args.is(at, "store")).last();
                if let Some(at) = store.filter(|at| at + 1 < args.len()) {
                    visit(at + 1, WRITE);
                }
            }
            Self::Migrate => {
                let operands = [("auth", 1), ("auth2", 2)];
                let keys = match options(args, 6, &operands).find(|&at| args.is(at, "keys")) {
                    Some(at) => at + 1..args.len(),
                    None => 3..args.len().min(4),
                };
                keys.for_each(|position| visit(position, BOTH));
            }
        }
    }
}

/// The positions of option words, stepping over as many operands as each takes.
fn options(args: Args, from: usize, operands: &[(&str, usize)]) -> impl Iterator<Item = usize> {
    let next = move |&at: &usize| {
        let taken = operands.iter().find(|(word, _)| args.is(at, word));
        Some(at + 1 + taken.map_or(0, |(_, count)| *count))
    };
    std::iter::successors(Some(from), next).take_while(move |&at| at < args.len())
}

impl Spec {
    fn parse(spec: &Frame) -> Option<Self> {
        let flags = spec.field("flags")?.items();
        if has_flag(flags, "not_key") {
            return None;
        }
        let search = spec.field("begin_search")?.field("spec")?;
        let find = spec.field("find_keys")?.field("spec")?;
        let signed = |map: &Frame, name| isize::try_from(map.field(name)?.integer()?).ok();
        let unsigned = |map, name| usize::try_from(signed(map, name)?).ok();
        Some(Self {
            begin: match search.field("keyword") {
                Some(word) => Begin::AfterKeyword {
                    word: word.text()?.into(),
                    from: signed(search, "startfrom")?,
                },
                None => Begin::Index(unsigned(search, "index")?),
            },
            extent: match signed(find, "lastkey") {
                Some(last) => Extent::Range { last, share: unsigned(find, "limit")?.max(1) },
                None => Extent::Counted {
                    count_at: unsigned(find, "keynumidx")?,
                    first_at: unsigned(find, "firstkey")?,
                },
            },
            step: unsigned(find, "keystep")?.max(1),
            access: KeyAccess {
                read: has_flag(flags, "access"),
                write: ["insert", "update", "delete"].iter().any(|flag| has_flag(flags, flag)),
            },
        })
    }

    fn visit(&self, args: Args, visit: &mut impl FnMut(usize, KeyAccess)) {
        let mut visit_from = |start| {
            let positions = self.positions(args, start).step_by(self.step);
            positions.for_each(|position| visit(position, self.access));
        };
        let (word, from) = match &self.begin {
            Begin::Index(start) => return visit_from(*start),
            Begin::AfterKeyword { word, from } => (word, *from),
        };
        let is_keyword = |at: &usize| args.is(*at, word);
        let mut forward = (from.unsigned_abs()..args.len()).filter(is_keyword);
        let found = match self.extent {
            _ if from < 0 => (1..(args.len() + 1).saturating_add_signed(from)).rfind(is_keyword),
            // An option such as GEORADIUS's STORE may be repeated, and the last one counts.
            Extent::Range { last: 0, .. } => return forward.for_each(|at| visit_from(at + 1)),
            _ => forward.next(),
        };
        if let Some(at) = found {
            visit_from(at + 1);
        }
    }

    fn positions(&self, args: Args, start: usize) -> std::ops::Range<usize> {
        let (first, end) = match self.extent {
            Extent::Range { last: last @ 0.., .. } => (start, start + last.unsigned_abs() + 1),
            Extent::Range { last, share } => {
                let end = start + args.len().saturating_sub(start) / share;
                (start, (end + 1).saturating_add_signed(last))
            }
            Extent::Counted { count_at, first_at } => {
                let count = args.get(start + count_at).and_then(parse_integer);
                let count = count.and_then(|count| usize::try_from(count).ok()).unwrap_or(0);
                let first = start + first_at;
                (first, first.saturating_add(count.saturating_mul(self.step)))
            }
        };
        first..end.min(args.len())
    }
}
