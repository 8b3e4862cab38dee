//! Decides whether a command is about mapped keys, and whether it may run. No I/O.

use std::borrow::Cow;
use std::sync::Arc;

use super::split::Split;
use crate::copies::local_reads::Wanted;
use crate::engine::aside::{self, AsideCommand, Databases};
use crate::mapping::claim::{Claim, OtherClaims};
use crate::mapping::map::Key;
use crate::mapping::ops::Op;
use crate::mapping::routing::Place;
use crate::mapping::schema::Schema;
use crate::mapping::unit::Reach;
use crate::redis::acl::User;
use crate::redis::commands::{CommandInfo, Role};
use crate::redis::rules::Rules;
use crate::resp::{Args, Command};
use crate::sabotage;
use crate::store::scripts::Names;

/// A larger command would hold up a shared connection, or be too large for Redis and close it.
pub const MAX_SHARED_COMMAND: usize = 1024 * 1024;

/// What commands are judged by. It is taken afresh for each batch.
pub struct Context {
    pub schema: Arc<Schema>,
    /// The claims of maps that only other proxies have.
    pub other_claims: Option<Arc<OtherClaims>>,
    /// `None` until Redis has been reached once.
    pub rules: Option<Arc<Rules>>,
    pub user: Option<Arc<User>>,
    pub names: Arc<Names>,
    pub mapped_database: u32,
    /// Whether there are maps or claims, and the client is in their database.
    pub maps_apply: bool,
    /// While Redis is paused, a write would hold up a shared connection.
    pub paused: bool,
    /// Whether Redis watches keys for the client, which must then read what Redis has.
    pub is_watching: bool,
}

pub enum Fast {
    /// It can share a connection.
    Forward {
        writes: bool,
    },
    Read(&'static Op),
    Write(&'static Op),
    /// It names `aside` keys and no row, and Redis runs it.
    Aside,
    Slow,
}

pub enum Verdict {
    Plain,
    Aside,
    Refused(String),
    Mapped(Split),
}

impl Context {
    pub fn find(&self, args: Args) -> Option<&Arc<CommandInfo>> {
        self.rules.as_ref()?.commands.find(args)
    }

    /// Recognises the common cases, and appends their mapped keys to `wanted`.
    #[inline]
    pub fn classify<'a>(
        &'a self,
        info: &CommandInfo,
        args: Args<'a>,
        wanted: &mut Vec<Wanted<'a>>,
    ) -> Fast {
        let shareable = can_share(info);
        if !shareable && info.role != Role::Script
            || self.names_own_channel(info, args)
            || self.written_claim(info, args).is_some()
        {
            return Fast::Slow;
        }
        let (known, mut named, mut aside, mut plain) = (wanted.len(), 0, 0, 0);
        if self.maps_apply {
            info.keys(args, |position, _| {
                let name = args.get(position).unwrap_or_default();
                named += 1;
                match self.look_up(name) {
                    Ok(None) => plain += 1,
                    Ok(Some(key)) => {
                        aside += usize::from(!key.map.loads_rows());
                        wanted.push(key);
                    }
                    Err(_) => aside += usize::from(self.aside_name(name).is_some()),
                }
            });
        }
        if named == plain {
            let fits = shareable && !self.paused && args.bytes().len() <= MAX_SHARED_COMMAND;
            return if fits { Fast::Forward { writes: info.writes } } else { Fast::Slow };
        }
        if !info.arity_fits(args.len()) || self.authorise(info, args).is_err() {
            return Fast::Slow;
        }
        let keys = &wanted[known..];
        let op = info.op.filter(|op| {
            let can_answer = aside == 0 || aside::can_answer(op) && !self.is_watching;
            let expected = op.key_positions(args.len()).len();
            can_answer && op.arity_fits(args.len()) && keys.len() == named && named == expected
        });
        let all = |op, reach| {
            keys.iter().all(|key| key.map.reach(op) == Ok(reach) && !key.map.needs_row_to_read(op))
        };
        match op {
            Some(op) if all(op, Reach::Nothing) => Fast::Read(op),
            Some(op) if all(op, Reach::Row) && keys[0].map.check_arguments(op, args).is_ok() => {
                Fast::Write(op)
            }
            _ if aside + plain == named => {
                wanted.truncate(known);
                Fast::Aside
            }
            _ => Fast::Slow,
        }
    }

    pub fn aside_command<'a>(
        &'a self,
        info: &'a CommandInfo,
        args: Args,
        database: u32,
    ) -> AsideCommand<'a> {
        AsideCommand::new(&self.schema, info, args, self.databases(database))
    }

    pub fn databases(&self, selected: u32) -> Databases {
        Databases { selected, mapped: self.mapped_database }
    }

    /// Whether it is a GETEX that the local cache may answer.
    pub fn renews_from_memory(&self, info: &CommandInfo) -> bool {
        info.name == "getex" && !self.is_watching
    }

    pub fn is_unrestricted(&self) -> bool {
        self.user.as_ref().is_some_and(|user| user.is_unrestricted())
    }

    /// Judges any command that Redis knows.
    pub fn judge(&self, info: &CommandInfo, args: Args, allow_non_atomic: bool) -> Verdict {
        self.try_judge(info, args, allow_non_atomic).unwrap_or_else(Verdict::Refused)
    }

    fn try_judge(
        &self,
        info: &CommandInfo,
        args: Args,
        allow_non_atomic: bool,
    ) -> Result<Verdict, String> {
        if self.names_own_channel(info, args) {
            return Err(self.reserved("channels"));
        }
        if let Some(claim) = self.written_claim(info, args) {
            return Err(lacks_map(claim));
        }
        let arriving = self.arriving_key(info, args);
        if arriving.map(|name| self.row_key(name)).transpose()?.flatten().is_some() {
            return Err(no_meaning(&info.name));
        }
        let mut positions = Vec::new();
        if self.maps_apply {
            info.keys(args, |position, _| positions.push(position));
        }
        // A destination in another database is unmapped, and one in this was checked above.
        if info.role == Role::Copy && (3..args.len()).any(|at| args.is(at, "db")) {
            positions.retain(|&position| position != 2);
        }
        let keys = positions
            .iter()
            .map(|&position| self.row_key(&args[position]))
            .collect::<Result<Vec<_>, _>>()?;
        // Redis refuses a command with the wrong number of arguments without running it.
        let redis_refuses = !info.arity_fits(args.len()) && info.stand_in.is_none();
        let names_rows = keys.iter().any(Option::is_some);
        let mut names = positions.iter().map(|&position| &args[position]).chain(arriving);
        if redis_refuses || !names_rows && !names.any(|name| self.aside_name(name).is_some()) {
            return Ok(Verdict::Plain);
        }
        self.authorise(info, args)?;
        if !names_rows {
            return Ok(Verdict::Aside);
        }
        let op = info.op.ok_or_else(|| no_meaning(&info.name))?;
        if !op.arity_fits(args.len()) {
            return Err(wrong_arity(op.name));
        }
        let keys = op.key_positions(args.len()).map(|position| self.row_key(&args[position]));
        let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
        if let [Some(key), ..] = &keys[..]
            && keys.iter().all(|key| key.as_ref().is_some_and(|key| key.map.writes_rows()))
        {
            key.map.check_arguments(op, args)?;
        }
        let split = Split::new(op, args, keys)?;
        for key in &split.step.keys {
            key.map.reach(op)?;
        }
        if split.plain.is_some() && split.step.reach() == Reach::Row && !allow_non_atomic {
            return Err(super::split::NOT_ATOMIC.into());
        }
        Ok(Verdict::Mapped(split))
    }

    /// The mapped key of this name, if it is one. An error if clients may not use it now.
    pub fn key(&self, name: &[u8]) -> Result<Option<Key>, String> {
        Ok(self.look_up(name)?.map(|wanted| wanted.to_key()))
    }

    /// As `key`, except that an `aside` key is Redis's.
    pub fn row_key(&self, name: &[u8]) -> Result<Option<Key>, String> {
        if self.aside_name(name).is_some() { Ok(None) } else { self.key(name) }
    }

    /// The normal form of an `aside` key, whether or not its map fits its table.
    pub fn aside_name<'a>(&self, name: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let (route, normal) = self.schema.route(name)?;
        (!route.config.mode.loads_rows() && !self.is_reserved(name)).then_some(normal)
    }

    #[inline]
    fn look_up<'a>(&'a self, name: &'a [u8]) -> Result<Option<Wanted<'a>>, String> {
        if self.is_reserved(name) {
            return Err(self.reserved("keys"));
        }
        match self.schema.place(name) {
            Place::Plain => Ok(None),
            Place::PlainAcrossColon(route) => {
                self.schema.router.warn_of_plain_use(route);
                Ok(None)
            }
            Place::Refused(misfit) => Err(self.schema.router.refuse(misfit)),
            Place::Mapped(route, name) => match &route.map {
                Ok(map) => Ok(Some(Wanted { map, name })),
                Err(fault) => Err(format!("ERR this key's map cannot be used: {fault}")),
            },
        }
    }

    /// The claim under which a key that the command would write stands for a row, if this proxy
    /// has no map for the key. As plain Redis, the write would never reach the row.
    #[inline]
    fn written_claim(&self, info: &CommandInfo, args: Args) -> Option<&Claim> {
        let claims = self.other_claims.as_ref().filter(|_| sabotage::holds("claim-refuses"))?;
        let claim_on = |key| claims.on_row(key, &self.schema);
        let mut found = self.arriving_key(info, args).and_then(claim_on);
        info.keys(args, |position, access| {
            if self.maps_apply && access.write {
                found = found.or_else(|| claim_on(args.get(position)?));
            }
        });
        found
    }

    /// Redis's own rules for the client's user.
    #[inline]
    pub fn authorise(&self, info: &CommandInfo, args: Args) -> Result<(), String> {
        match &self.user {
            Some(user) if user.is_unrestricted() => Ok(()),
            Some(user) => {
                user.check(info, args)?;
                // Or a user confined to `user:0*` could reach every row.
                let normal = self.with_normal_keys(info, args);
                normal.map_or(Ok(()), |command| user.check(info, command.args()))
            }
            None if self.rules.as_ref().is_some_and(|rules| rules.lists_users()) => {
                Err("NOPERM this user no longer exists".into())
            }
            None => Err(
                "NOPERM the proxy cannot tell what this user may do; allow its own user +acl|list"
                    .into(),
            ),
        }
    }

    /// The command with each key in its one spelling, unless it has them so already.
    fn with_normal_keys(&self, info: &CommandInfo, args: Args) -> Option<Command> {
        let mut words: Option<Vec<Cow<[u8]>>> = None;
        info.keys(args, |position, _| {
            if let Some((_, normal @ Cow::Owned(_))) = self.schema.route(&args[position]) {
                words.get_or_insert_with(|| args.iter().map(Cow::from).collect())[position] =
                    normal;
            }
        });
        words.map(|words| Command::new(&words))
    }

    /// Authorises one of the proxy's own commands as the Redis command that does the like.
    pub fn authorise_as(&self, words: &[&[u8]]) -> Result<(), String> {
        let command = Command::new(words);
        let info =
            self.find(command.args()).ok_or("NOPERM Redis lacks the command that allows this")?;
        self.authorise(info, command.args())
    }

    /// Whether any argument of a command that nobody knows could be a key that it must not touch.
    pub fn may_name_mapped_key(&self, args: Args) -> bool {
        self.maps_apply && args.iter().skip(1).any(|arg| !matches!(self.key(arg), Ok(None)))
    }

    /// The name that MOVE or COPY would create in the mapped database.
    fn arriving_key<'a>(&self, info: &CommandInfo, args: Args<'a>) -> Option<&'a [u8]> {
        let (position, database) = aside::destination(info, args)?;
        let is_mapped = database == i64::from(self.mapped_database);
        args.get(position).filter(|_| {
            is_mapped && (!self.schema.routes.is_empty() || self.other_claims.is_some())
        })
    }

    #[inline]
    fn names_own_channel(&self, info: &CommandInfo, args: Args) -> bool {
        let channels = match info.role {
            Role::Publish => 1,
            Role::Subscribe => usize::MAX,
            _ => return false,
        };
        !self.schema.routes.is_empty()
            && args.iter().skip(1).take(channels).any(|name| self.is_reserved(name))
    }

    #[inline]
    fn is_reserved(&self, name: &[u8]) -> bool {
        name.starts_with(self.names.prefix.as_bytes())
    }

    fn reserved(&self, what: &str) -> String {
        format!(
            "ERR {what} that start with '{}' are the proxy's own (redis.key_prefix)",
            self.names.prefix
        )
    }
}

#[inline]
pub fn can_share(info: &CommandInfo) -> bool {
    matches!(info.role, Role::Plain | Role::Publish) && !info.blocking && !info.admin
}

pub fn wrong_arity(name: &str) -> String {
    format!("ERR wrong number of arguments for '{name}' command")
}

pub fn lacks_map(claim: &Claim) -> String {
    format!(
        "ERR this key stands for a row under the map '{}', which this proxy lacks. Add the map \
         here; or, if it has been removed, wait until no proxy has had it for 30 s",
        claim.key
    )
}

fn no_meaning(name: &str) -> String {
    format!("ERR '{name}' has no meaning on a mapped key")
}
