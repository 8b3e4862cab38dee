//! Decides where any command that Redis knows must run, or why it may not.

use super::errors::{NOT_ATOMIC, lacks_map, no_meaning, wrong_arity};
use super::policy::Policy;
use super::split::Split;
use crate::mapping::group::WriteScope;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::Args;

pub enum Target {
    /// It names no mapped key, and goes to Redis as it is.
    Plain,
    /// It names `aside` keys and no row. Redis runs it between the proxy's checks.
    Aside,
    /// It names rows, and the engine runs it.
    Mapped(Split),
}

impl Target {
    /// The error is the line with which to refuse the command.
    pub fn of(
        policy: &Policy,
        info: &CommandInfo,
        args: Args,
        allow_non_atomic: bool,
    ) -> Result<Self, String> {
        let lookup = &policy.keys;
        if lookup.names_internal_channel(info, args) {
            return Err(lookup.reserved_error("channels"));
        }
        if let Some(claim) = lookup.written_claim(info, args) {
            return Err(lacks_map(claim));
        }
        let arriving = lookup.arriving_key(info, args);
        if arriving.map(|name| lookup.row_key(name)).transpose()?.flatten().is_some() {
            return Err(no_meaning(&info.name));
        }
        let mut positions = Vec::new();
        if lookup.maps_apply {
            info.keys(args, |position, _| positions.push(position));
        }
        // A destination in another database is unmapped, and one in this was checked above.
        if info.role == Role::Copy && (3..args.len()).any(|at| args.is(at, "db")) {
            positions.retain(|&position| position != 2);
        }
        let keys = positions
            .iter()
            .map(|&position| lookup.row_key(&args[position]))
            .collect::<Result<Vec<_>, _>>()?;
        // Redis refuses a command with the wrong number of arguments without running it.
        let redis_refuses = !info.arity_fits(args.len()) && info.stand_in.is_none();
        let names_rows = keys.iter().any(Option::is_some);
        let mut names = positions.iter().map(|&position| &args[position]).chain(arriving);
        if redis_refuses || !names_rows && !names.any(|name| lookup.aside_name(name).is_some()) {
            return Ok(Self::Plain);
        }
        policy.authorise(info, args)?;
        if !names_rows {
            return Ok(Self::Aside);
        }
        let op = info.op.ok_or_else(|| no_meaning(&info.name))?;
        if !op.arity_fits(args.len()) {
            return Err(wrong_arity(op.name));
        }
        let keys = op.key_positions(args.len()).map(|position| lookup.row_key(&args[position]));
        let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
        if let [Some(key), ..] = &keys[..]
            && keys.iter().all(|key| key.as_ref().is_some_and(|key| key.map.writes_rows()))
        {
            key.map.check_arguments(op, args)?;
        }
        let split = Split::new(op, info.properties.per_key, args, keys)?;
        for key in &split.mapped.keys {
            key.map.write_scope(op)?;
        }
        if split.plain.is_some()
            && split.mapped.write_scope() == WriteScope::Row
            && !allow_non_atomic
        {
            return Err(NOT_ATOMIC.into());
        }
        Ok(Self::Mapped(split))
    }
}
