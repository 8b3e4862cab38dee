//! The backend's commands, learnt from its reply to COMMAND.

mod key_spec;
mod properties;
mod role;

use std::sync::Arc;

use foldhash::HashMap;

pub use self::key_spec::{KeyAccess, sort_patterns};
use self::key_spec::{KeyFinder, has_flag};
pub use self::properties::{PauseChange, PerKey, Properties, SubscriptionKind};
pub use self::role::Role;
use crate::mapping::ops::{self, Op};
use crate::resp::{Args, Frame};

/// Commands that work on mapped keys whatever the backend, each with the one that it resembles.
const STAND_INS: [(&str, &str); 5] = [
    ("cas", "getset"),
    ("cad", "getdel"),
    ("delex", "getdel"),
    ("delifeq", "getdel"),
    ("hgetdel", "hdel"),
];

/// Subcommands of CLIENT that libraries send as they connect, even to a server that lacks them.
const HANDSHAKE_SUBCOMMANDS: [&str; 3] = ["setinfo", "maint_notifications", "capa"];

const MAX_NAME: usize = 64;

#[derive(Debug, Default)]
pub struct CommandTable {
    commands: Names,
    /// Redis 7.0 words some errors differently from its successors.
    pub is_redis_7_0: bool,
}

#[derive(Clone, Debug)]
pub struct CommandInfo {
    /// As in `get` or `client|id`.
    pub name: String,
    pub op: Option<&'static Op>,
    /// Whether it may change data or publish.
    pub writes: bool,
    pub read_only: bool,
    /// Whether Redis refuses it when out of memory, because it may store something.
    pub needs_memory: bool,
    pub blocking: bool,
    pub admin: bool,
    /// Whether it runs before AUTH, and whatever the user's rules.
    pub no_auth: bool,
    /// Whether it is refused inside a MULTI, which that aborts.
    pub no_multi: bool,
    pub role: Role,
    pub properties: Properties,
    /// ACL categories, without the `@`.
    pub categories: Vec<String>,
    /// For a command that the backend lacks, the one whose ACL rules apply to it.
    pub stand_in: Option<&'static str>,
    arity: i64,
    key_finder: KeyFinder,
    subcommands: Names,
}

#[derive(Clone, Debug, Default)]
struct Names(HashMap<Box<[u8]>, Arc<CommandInfo>>);

impl Names {
    fn parse(entries: &[Frame]) -> Self {
        let mut names = Self::default();
        entries.iter().filter_map(CommandInfo::parse).for_each(|info| names.add(info));
        names
    }

    /// Keeps an entry that is already there.
    fn add(&mut self, info: CommandInfo) {
        let word = info.name.rsplit('|').next().unwrap_or_default();
        self.0.entry(word.as_bytes().into()).or_insert_with(|| Arc::new(info));
    }

    #[inline]
    fn get(&self, name: &[u8]) -> Option<&Arc<CommandInfo>> {
        let mut buffer = [0; MAX_NAME];
        let lower_case = buffer.get_mut(..name.len())?;
        lower_case.iter_mut().zip(name).for_each(|(to, from)| *to = from.to_ascii_lowercase());
        self.0.get(&*lower_case)
    }
}

impl CommandTable {
    pub fn parse(reply_to_command: &Frame) -> Self {
        let mut commands = Names::parse(reply_to_command.items());
        for (name, stand_in) in STAND_INS {
            let model = commands.get(stand_in.as_bytes()).filter(|model| model.locates_keys());
            if let Some((op, model)) = Op::find(name.as_bytes()).zip(model) {
                commands.add(CommandInfo {
                    name: name.into(),
                    op: Some(op),
                    stand_in: Some(stand_in),
                    arity: op.arity,
                    key_finder: KeyFinder::first_key_read_and_written(),
                    ..CommandInfo::clone(model)
                });
            }
        }
        let mut is_redis_7_0 = false;
        if let Some(client) = commands.0.get_mut(&b"client"[..]).map(Arc::make_mut) {
            is_redis_7_0 = client.subcommands.get(b"setinfo").is_none();
            let model = CommandInfo { subcommands: Names::default(), ..client.clone() };
            for greeting in HANDSHAKE_SUBCOMMANDS {
                let name = format!("client|{greeting}");
                let role = Role::of(&name);
                client.subcommands.add(CommandInfo { name, role, ..model.clone() });
            }
        }
        Self { commands, is_redis_7_0 }
    }

    /// The command's entry, or its container's if the subcommand is unknown.
    #[inline]
    pub fn find(&self, args: Args) -> Option<&Arc<CommandInfo>> {
        let command = self.commands.get(args.get(0)?)?;
        if !command.is_container() {
            return Some(command);
        }
        args.get(1).and_then(|word| command.subcommands.get(word)).or(Some(command))
    }

    /// Why maps cannot be used with this backend, if they cannot.
    pub fn fault(&self) -> Option<&'static str> {
        let locates_keys = self.iter().any(|info| info.locates_keys());
        (!locates_keys).then_some(
            "this server's reply to COMMAND does not say where commands have their keys, so the \
             proxy cannot tell which use a mapped key. Maps need Redis 7.0 or later, or Valkey",
        )
    }

    /// Every command and subcommand.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<CommandInfo>> {
        let commands = self.commands.0.values();
        commands.flat_map(|command| command.subcommands.0.values().chain([command]))
    }
}

impl CommandInfo {
    fn parse(entry: &Frame) -> Option<Self> {
        let part = |index| entry.items().get(index).map_or(&[][..], Frame::items);
        let name = entry.items().first()?.text()?.to_ascii_lowercase();
        let flag = |name| has_flag(part(2), name);
        let categories = part(6).iter().filter_map(|category| category.text()?.strip_prefix('@'));
        // COMMAND does not always show the may_replicate flag that these have.
        let replicates = matches!(&*name, "publish" | "spublish" | "eval" | "evalsha" | "fcall");
        let key_finder = KeyFinder::parse(&name, part(2), entry.items().get(8).map(Frame::items));
        Some(Self {
            // A command whose keys cannot be told from its values is refused on a mapped key.
            op: Op::find(name.as_bytes()).filter(|_| !matches!(key_finder, KeyFinder::Unknown)),
            writes: flag("write") || flag("may_replicate") || replicates,
            read_only: flag("readonly"),
            needs_memory: flag("denyoom"),
            blocking: flag("blocking"),
            admin: flag("admin"),
            no_auth: flag("no_auth"),
            no_multi: flag("no_multi"),
            role: Role::of(&name),
            properties: Properties::of(&name),
            categories: categories.map(str::to_ascii_lowercase).collect(),
            stand_in: None,
            arity: entry.items().get(1)?.integer()?,
            key_finder,
            subcommands: Names::parse(part(9)),
            name,
        })
    }

    #[inline]
    pub fn is_container(&self) -> bool {
        !self.subcommands.0.is_empty()
    }

    #[inline]
    pub fn arity_fits(&self, argc: usize) -> bool {
        ops::arity_fits(self.arity, argc)
    }

    /// Whether it may go over a shared connection, in a pipeline with other commands.
    #[inline]
    pub fn can_share_connection(&self) -> bool {
        matches!(self.role, Role::Plain | Role::Publish) && !self.blocking && !self.admin
    }

    /// Whether it may go over a shared connection once the proxy has looked at it by itself.
    pub fn can_share_connection_alone(&self) -> bool {
        self.can_share_connection()
            || self.role.surveys_database()
            || matches!(self.role, Role::Move | Role::Copy | Role::Sort)
    }

    /// Whether, inside a transaction, it neither needs nor leaves any state on its connection.
    pub fn is_stateless_in_multi(&self) -> bool {
        use Role::*;
        matches!(self.role, Plain | Publish | Script | Move | Copy) && !self.admin
    }

    /// Whether its name and its keys decide if a user may run it. They do not for a script, for
    /// SORT, whose patterns reach further keys, or for a module's command, which may do anything.
    pub fn is_authorised_by_its_keys(&self) -> bool {
        let is_built_in = self.categories.iter().any(|name| name == "fast" || name == "slow");
        matches!(self.role, Role::Plain | Role::Move | Role::Copy) && is_built_in
    }

    /// Whether it is a REPLCONF ACK or GETACK.
    pub fn is_replica_ack(&self, args: Args) -> bool {
        self.properties.carries_replica_acks
            && (args.is(1, "ack") || args.is(1, "getack"))
            && args.len() % 2 == 1
    }

    /// Whether the backend says where all its keys are.
    pub fn locates_keys(&self) -> bool {
        !matches!(self.key_finder, KeyFinder::Unknown)
    }

    /// Visits the position of each key, or without `locates_keys`, of each argument. Every position
    /// is within `args`, however malformed.
    #[inline]
    pub fn keys(&self, args: Args, visit: impl FnMut(usize, KeyAccess)) {
        self.key_finder.visit(args, visit);
    }
}
