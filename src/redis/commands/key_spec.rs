//! Finds a command's keys by Redis's key specifications.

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

/// SORT's options, with how many arguments follow each.
const SORT_OPERANDS: [(&str, usize); 4] = [("limit", 2), ("get", 1), ("by", 1), ("store", 1)];

#[derive(Clone, Debug)]
pub enum KeyFinder {
    /// Most commands: one key, straight after the name.
    First(KeyAccess),
    Specs(Vec<Spec>),
    // The specifications of these depend on their options.
    Set,
    Sort,
    Migrate,
    /// The backend does not say where the keys are, so any argument may be one.
    Unknown,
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

    /// `flags` are the command's, and `specs` is `None` if the backend gives no specifications.
    pub fn parse(name: &str, flags: &[Frame], specs: Option<&[Frame]>) -> Self {
        let Some(listed) = specs else { return Self::Unknown };
        let spec_has = |spec: &Frame, flag| {
            spec.field("flags").is_some_and(|flags| has_flag(flags.items(), flag))
        };
        let listed: Vec<_> = listed.iter().filter(|spec| !spec_has(spec, "not_key")).collect();
        let specs: Vec<_> = listed.iter().filter_map(|spec| Spec::parse(spec)).collect();
        // A module may find its keys by code of its own, and describe only some of them, or none.
        let is_partial = specs.len() < listed.len()
            || has_flag(flags, "module")
                && has_flag(flags, "movablekeys")
                && (specs.iter().all(Spec::is_fixed)
                    || listed.iter().any(|spec| spec_has(spec, "incomplete")));
        match (name, &specs[..]) {
            ("set", _) => Self::Set,
            ("sort" | "sort_ro", _) => Self::Sort,
            ("migrate", _) => Self::Migrate,
            // Its conditions reveal the value, though its specification does not say so.
            ("delex", _) => Self::First(BOTH),
            _ if is_partial => Self::Unknown,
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
            Self::Unknown => (1..args.len()).for_each(|position| visit(position, BOTH)),
            Self::Set => {
                let reveals = |at| ["get", "ifeq", "ifne"].iter().any(|word| args.is(at, word));
                visit(1, KeyAccess { read: (3..args.len()).any(reveals), write: true });
            }
            Self::Sort => {
                visit(1, READ);
                let store =
                    options(args, 2, &SORT_OPERANDS).filter(|&at| args.is(at, "store")).last();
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

/// The patterns after SORT's BY and GET, by which it reads keys that it does not name.
pub fn sort_patterns<'a>(args: Args<'a>) -> impl Iterator<Item = &'a [u8]> {
    let takes_pattern = move |&at: &usize| args.is(at, "by") || args.is(at, "get");
    options(args, 2, &SORT_OPERANDS).filter(takes_pattern).filter_map(move |at| args.get(at + 1))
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

    /// Whether its keys' positions follow from the number of arguments alone.
    fn is_fixed(&self) -> bool {
        matches!((&self.begin, self.extent), (Begin::Index(_), Extent::Range { .. }))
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

pub fn has_flag(flags: &[Frame], name: &str) -> bool {
    flags.iter().any(|flag| flag.text() == Some(name))
}
