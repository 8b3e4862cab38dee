//! Recognises the common commands, which can run together with their neighbours in a pipeline.

use super::policy::Policy;
use crate::copies::local_reads::KeyRef;
use crate::engine::aside;
use crate::mapping::group::WriteScope;
use crate::mapping::ops::Op;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::Args;

/// A larger command would hold up a shared connection, or be too large for Redis and close it.
pub const MAX_SHARED_COMMAND: usize = 1024 * 1024;

pub enum Class {
    /// It names no mapped key, and can share a connection.
    Forward { writes: bool },
    /// It only reads mapped keys.
    Read(&'static Op),
    /// It writes rows, and names no other key.
    Write(&'static Op),
    /// It names `aside` keys and no row, and Redis runs it.
    Aside,
    /// Anything else, errors included. It must run by itself.
    Other,
}

impl Class {
    /// Appends the command's mapped keys to `wanted`.
    #[inline]
    pub fn of<'a>(
        policy: &'a Policy,
        info: &CommandInfo,
        args: Args<'a>,
        wanted: &mut Vec<KeyRef<'a>>,
    ) -> Self {
        let lookup = &policy.keys;
        let shareable = info.can_share_connection();
        if !shareable && info.role != Role::Script
            || lookup.names_internal_channel(info, args)
            || lookup.written_claim(info, args).is_some()
        {
            return Self::Other;
        }
        let known = wanted.len();
        // How many keys it names, and how many of those are `aside` keys and plain ones.
        let mut named = 0;
        let mut aside = 0;
        let mut plain = 0;
        if lookup.maps_apply {
            info.keys(args, |position, _| {
                let name = args.get(position).unwrap_or_default();
                named += 1;
                match lookup.look_up(name) {
                    Ok(None) => plain += 1,
                    Ok(Some(key)) => {
                        aside += usize::from(!key.map.loads_rows());
                        wanted.push(key);
                    }
                    Err(_) => aside += usize::from(lookup.aside_name(name).is_some()),
                }
            });
        }
        if named == plain {
            let fits = shareable && !policy.paused && args.bytes().len() <= MAX_SHARED_COMMAND;
            return if fits { Self::Forward { writes: info.writes } } else { Self::Other };
        }
        if !info.arity_fits(args.len()) || policy.authorise(info, args).is_err() {
            return Self::Other;
        }
        let keys = &wanted[known..];
        let op = info.op.filter(|op| {
            let can_answer = aside == 0 || aside::can_answer(op) && !policy.is_watching;
            let expected = op.key_positions(args.len()).len();
            can_answer && op.arity_fits(args.len()) && keys.len() == named && named == expected
        });
        let all_have_scope = |op, write_scope| {
            keys.iter().all(|key| {
                key.map.write_scope(op) == Ok(write_scope) && !key.map.needs_row_to_read(op)
            })
        };
        match op {
            Some(op) if all_have_scope(op, WriteScope::Nothing) => Self::Read(op),
            Some(op)
                if all_have_scope(op, WriteScope::Row)
                    && keys[0].map.check_arguments(op, args).is_ok() =>
            {
                Self::Write(op)
            }
            _ if aside + plain == named => {
                wanted.truncate(known);
                Self::Aside
            }
            _ => Self::Other,
        }
    }
}
