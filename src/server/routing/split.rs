//! Splits a command that names both mapped and plain keys, and joins the two replies. No I/O.

use super::errors::wrong_arity;
use crate::mapping::group::MappedCommand;
use crate::mapping::map::Key;
use crate::mapping::ops::Op;
use crate::redis::commands::PerKey;
use crate::resp::{Args, Command, Writer, elements, parse_integer};

pub struct Split {
    pub mapped: MappedCommand,
    /// The part for Redis, if there is one.
    pub plain: Option<(Command, Join)>,
}

/// How the replies to the two parts become one.
pub enum Join {
    /// For each element of the reply, whether it is mapped.
    Interleave(Vec<bool>),
    Sum,
    /// Both are OK.
    Either,
}

impl Split {
    /// `keys` has each key of the command, or `None` for one that is not mapped.
    pub fn new(
        op: &'static Op,
        per_key: Option<PerKey>,
        args: Args,
        keys: Vec<Option<Key>>,
    ) -> Result<Self, String> {
        let mapped: Vec<_> = keys.iter().map(Option::is_some).collect();
        let keys = keys.into_iter().flatten().collect();
        if !mapped.contains(&false) {
            return Ok(Self {
                mapped: MappedCommand { op, raw: args.to_command(), keys },
                plain: None,
            });
        }
        let (join, args_per_key) = match per_key {
            Some(PerKey::Returns) => (Join::Interleave(mapped.clone()), 1),
            Some(PerKey::Counts) => (Join::Sum, 1),
            Some(PerKey::Stores) if args.len() % 2 == 1 => (Join::Either, 2),
            Some(PerKey::Stores) => return Err(wrong_arity(op.name)),
            None => return Err(format!("ERR '{}' cannot mix mapped and plain keys", op.name)),
        };
        let part = |wanted: bool| {
            let kept = args
                .iter()
                .enumerate()
                .filter(|(at, _)| *at == 0 || mapped[(at - 1) / args_per_key] == wanted);
            Command::new(&kept.map(|(_, arg)| arg).collect::<Vec<_>>())
        };
        Ok(Self {
            mapped: MappedCommand { op, raw: part(true), keys },
            plain: Some((part(false), join)),
        })
    }
}

impl Join {
    /// `mapped` is a successful reply, and `plain` is whatever Redis answered.
    pub fn write(&self, mapped: &[u8], plain: &[u8], out: &mut Writer) {
        if plain.starts_with(b"-") {
            return out.raw(plain);
        }
        match self {
            Self::Interleave(order) => {
                let [mut mapped, mut plain] =
                    [mapped, plain].map(|reply| elements(reply).unwrap_or_default().into_iter());
                out.array(order.len());
                for &is_mapped in order {
                    match if is_mapped { mapped.next() } else { plain.next() } {
                        Some(element) => out.raw(element),
                        None => out.error("ERR Redis's reply is too short"),
                    }
                }
            }
            Self::Sum => {
                let count = |reply: &[u8]| {
                    reply.get(1..).and_then(|n| parse_integer(n.trim_ascii_end())).unwrap_or(0)
                };
                out.integer(count(mapped) + count(plain));
            }
            Self::Either => out.raw(mapped),
        }
    }
}
