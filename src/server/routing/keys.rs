//! Tells what a name is to one client: a mapped key, a plain one, or one of the proxy's.

use std::borrow::Cow;
use std::sync::Arc;

use crate::backends::Backends;
use crate::copies::local_reads::KeyRef;
use crate::engine::aside::{self, AsideCommand, Databases};
use crate::mapping::claim::{Claim, OtherClaims};
use crate::mapping::map::Key;
use crate::mapping::routing::Place;
use crate::mapping::schema::Schema;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::{Args, Command};
use crate::sabotage;
use crate::store::Names;

pub struct KeyLookup {
    pub schema: Arc<Schema>,
    /// The claims of maps that only other proxies have.
    pub other_claims: Option<Arc<OtherClaims>>,
    pub names: Arc<Names>,
    pub mapped_database: u32,
    /// Whether there are maps or claims, and the client is in their database.
    pub maps_apply: bool,
}

impl KeyLookup {
    /// For a client in `database`. An open MULTI keeps its maps, and passes them as `fixed_schema`.
    #[inline]
    pub fn new(backends: &Backends, fixed_schema: Option<&Arc<Schema>>, database: u32) -> Self {
        let other_claims = backends.ownership.others();
        let schema = match (fixed_schema, &other_claims) {
            (Some(schema), _) => schema.clone(),
            (None, Some(claims)) => claims.add_stand_ins(backends.schema.current()),
            (None, None) => backends.schema.current(),
        };
        let has_maps = !schema.routes.is_empty() || other_claims.is_some();
        let mapped_database = backends.endpoint.own_login.database;
        Self {
            schema,
            other_claims,
            names: backends.names.clone(),
            mapped_database,
            maps_apply: has_maps && database == mapped_database,
        }
    }

    /// The mapped key of this name, if it is one. An error if clients may not use it now.
    pub fn key(&self, name: &[u8]) -> Result<Option<Key>, String> {
        Ok(self.look_up(name)?.map(|wanted| wanted.to_key()))
    }

    /// As `key`, but `None` for an `aside` key, whose commands Redis runs.
    pub fn row_key(&self, name: &[u8]) -> Result<Option<Key>, String> {
        if self.aside_name(name).is_some() { Ok(None) } else { self.key(name) }
    }

    /// The normal form of an `aside` key, whether or not its map fits its table.
    pub fn aside_name<'a>(&self, name: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let (route, normal) = self.schema.route(name)?;
        (!route.config.mode.loads_rows() && !self.is_internal(name)).then_some(normal)
    }

    #[inline]
    pub(super) fn look_up<'a>(&'a self, name: &'a [u8]) -> Result<Option<KeyRef<'a>>, String> {
        if self.is_internal(name) {
            return Err(self.reserved_error("keys"));
        }
        match self.schema.place(name) {
            Place::Plain => Ok(None),
            Place::PlainAcrossColon(route) => {
                self.schema.router.warn_of_plain_use(route);
                Ok(None)
            }
            Place::Refused(misfit) => Err(self.schema.router.refuse(misfit)),
            Place::Mapped(route, name) => match &route.map {
                Ok(map) => Ok(Some(KeyRef { map, name })),
                Err(fault) => Err(format!("ERR this key's map cannot be used: {fault}")),
            },
        }
    }

    /// The claim under which a key that the command would write stands for a row, if this proxy
    /// has no map for the key. As plain Redis, the write would never reach the row.
    #[inline]
    pub(super) fn written_claim(&self, info: &CommandInfo, args: Args) -> Option<&Claim> {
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

    /// The command with each key in its normal form. `None` if they all have it already.
    pub(super) fn with_normal_keys(&self, info: &CommandInfo, args: Args) -> Option<Command> {
        let mut words: Option<Vec<Cow<[u8]>>> = None;
        info.keys(args, |position, _| {
            if let Some((_, normal @ Cow::Owned(_))) = self.schema.route(&args[position]) {
                words.get_or_insert_with(|| args.iter().map(Cow::from).collect())[position] =
                    normal;
            }
        });
        words.map(|words| Command::new(&words))
    }

    /// Whether any argument of an unknown command could be a mapped or an internal key.
    pub fn may_name_mapped_key(&self, args: Args) -> bool {
        self.maps_apply && args.iter().skip(1).any(|arg| !matches!(self.key(arg), Ok(None)))
    }

    /// The name that MOVE or COPY would create in the mapped database.
    pub(super) fn arriving_key<'a>(&self, info: &CommandInfo, args: Args<'a>) -> Option<&'a [u8]> {
        let (position, database) = aside::destination(info, args)?;
        let is_mapped = database == i64::from(self.mapped_database);
        args.get(position).filter(|_| {
            is_mapped && (!self.schema.routes.is_empty() || self.other_claims.is_some())
        })
    }

    #[inline]
    pub(super) fn names_internal_channel(&self, info: &CommandInfo, args: Args) -> bool {
        let channels = match info.role {
            Role::Publish => 1,
            Role::Subscribe => usize::MAX,
            _ => return false,
        };
        !self.schema.routes.is_empty()
            && args.iter().skip(1).take(channels).any(|name| self.is_internal(name))
    }

    #[inline]
    fn is_internal(&self, name: &[u8]) -> bool {
        name.starts_with(self.names.prefix.as_bytes())
    }

    pub(super) fn reserved_error(&self, what: &str) -> String {
        format!(
            "ERR {what} that start with '{}' are the proxy's own (redis.key_prefix)",
            self.names.prefix
        )
    }
}
