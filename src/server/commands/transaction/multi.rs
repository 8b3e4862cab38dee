//! The commands that an open MULTI has queued, and what they will write.

use std::sync::Arc;

use super::held::HeldCommands;
use crate::config::Config;
use crate::mapping::group::MappedCommand;
use crate::mapping::schema::Schema;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::{Args, Command};
use crate::server::connection::{DedicatedConnection, Expect};
use crate::server::routing::{Join, errors};

/// What a queued command costs beyond its bytes.
const QUEUED_OVERHEAD: usize = 200;

pub struct Multi {
    /// The database in which the commands from here on will run.
    pub(super) database: u32,
    pub(super) held: HeldCommands,
    pub(super) writes: Writes,
    schema: Arc<Schema>,
    aborted: bool,
    /// The MULTI as the client spelled it, which MONITOR shows.
    opening: Vec<u8>,
    order: Vec<Queued>,
    mapped: Vec<MappedCommand>,
    /// Redis mostly refuses such a command. If it does not, the command may write.
    has_unknown_command: bool,
    /// A subscription may have several replies, which shifts those of the commands after it.
    subscribes: bool,
    bytes: usize,
}

/// The kinds of key that a command or a transaction writes.
#[derive(Clone, Copy, Default)]
pub struct Writes {
    pub rows: bool,
    pub plain: bool,
    pub aside: bool,
}

/// Where a queued command's reply will come from.
pub enum Queued {
    Plain,
    /// A plain command whose reply the proxy must see.
    Intercepted(Role, Command),
    Mapped,
    Both(Join),
}

impl Multi {
    pub(super) fn new(schema: &Arc<Schema>, database: u32, opening: Args) -> Self {
        Self {
            database,
            held: HeldCommands::new(schema),
            writes: Writes::default(),
            schema: schema.clone(),
            aborted: false,
            opening: opening.bytes().to_vec(),
            order: Vec::new(),
            mapped: Vec::new(),
            has_unknown_command: false,
            subscribes: false,
            bytes: 0,
        }
    }

    pub(super) fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    pub(super) fn abort(&mut self) {
        self.aborted = true;
    }

    /// Whether EXEC must refuse to run it.
    pub(super) fn must_abort(&self, config: &Config) -> bool {
        let may_not_be_atomic = self.has_unknown_command && self.writes.rows;
        // A subscription's several replies would hide where the checks of `aside` keys answer.
        let cannot_be_checked = self.subscribes && self.held.has_aside_keys();
        self.aborted || cannot_be_checked || may_not_be_atomic && !config.allow_non_atomic_multi
    }

    /// False for a command whose effect on the session the proxy could not follow.
    pub(super) fn allows(&self, role: Role, args: Args) -> bool {
        match role {
            Role::ClientReply | Role::Replicate | Role::Auth => false,
            Role::Hello if args.len() > 2 => false,
            Role::Hello | Role::Select | Role::ClientTracking => !self.subscribes,
            _ => true,
        }
    }

    /// Counts a command of `size` bytes in, unless the transaction cannot take it.
    pub(super) fn admit(
        &mut self,
        config: &Config,
        writes: Writes,
        size: usize,
    ) -> Result<(), &'static str> {
        let rows = self.writes.rows || writes.rows;
        let plain = self.writes.plain || writes.plain;
        self.bytes += size + QUEUED_OVERHEAD;
        if rows && plain && !config.allow_non_atomic_multi {
            return Err(errors::NOT_ATOMIC);
        }
        if self.bytes > config.limits.max_request_buffer {
            return Err("ERR the transaction exceeds limits.max_request_buffer");
        }
        self.writes = Writes { rows, plain, ..self.writes };
        Ok(())
    }

    pub(super) fn push_plain(&mut self, info: Option<&CommandInfo>, queued: Queued) {
        self.order.push(queued);
        match info {
            Some(info) => {
                self.subscribes |= matches!(info.role, Role::Subscribe | Role::Unsubscribe);
            }
            None => self.has_unknown_command = true,
        }
    }

    /// `join` is set if the command has a part for Redis too.
    pub(super) fn push_mapped(&mut self, command: MappedCommand, join: Option<Join>) {
        self.order.push(join.map_or(Queued::Mapped, Queued::Both));
        self.mapped.push(command);
    }

    pub(super) fn order(&self) -> &[Queued] {
        &self.order
    }

    pub(super) fn take_mapped(&mut self) -> Vec<MappedCommand> {
        std::mem::take(&mut self.mapped)
    }

    /// Opens Redis's transaction, and sends it the held commands but for the last `except`.
    pub(super) fn begin_on(&self, dedicated: &mut DedicatedConnection, except: usize) {
        dedicated.send(&self.opening, Expect::MultiStart);
        let held = self.held.encoded();
        let count = held.len() - except;
        for command in held.take(count) {
            dedicated.send(command, Expect::MUTED_IN_MULTI);
        }
    }
}
