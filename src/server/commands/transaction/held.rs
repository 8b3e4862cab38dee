//! The commands of a transaction that are Redis's to run, kept in case one names an `aside` key.
//! They must then all be sent together, after the checks of those keys.

use crate::engine::aside::AsideCommand;
use crate::mapping::schema::Schema;
use crate::redis::commands::CommandInfo;
use crate::resp::{Args, Command};
use crate::server::routing::Policy;

pub struct HeldCommands {
    /// Each with the database in which it runs.
    commands: Vec<(Command, u32)>,
    /// False if there is no `aside` map, or once a command has had to go to Redis at once.
    is_complete: bool,
    has_aside_keys: bool,
}

impl HeldCommands {
    pub fn new(schema: &Schema) -> Self {
        let is_needed = schema.routes.iter().any(|route| !route.config.mode.loads_rows());
        Self { commands: Vec::new(), is_complete: is_needed, has_aside_keys: false }
    }

    /// Returns whether it has kept the command. One that Redis may refuse is not kept, so that
    /// Redis words the error.
    pub fn push(
        &mut self,
        policy: &Policy,
        info: Option<&CommandInfo>,
        args: Args,
        database: u32,
    ) -> bool {
        let accepted = info.filter(|info| {
            let is_valid = info.arity_fits(args.len()) && !info.is_container() && !info.no_multi;
            is_valid && policy.authorise(info, args).is_ok()
        });
        let Some(info) = accepted else {
            self.is_complete = false;
            return false;
        };
        self.has_aside_keys |= !policy.keys.aside_command(info, args, database).keys.is_empty();
        let keeps = self.is_complete || self.has_aside_keys;
        if keeps {
            self.commands.push((args.to_command(), database));
        }
        keeps
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn has_aside_keys(&self) -> bool {
        self.has_aside_keys
    }

    pub fn encoded(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.commands.iter().map(|(command, _)| command.args().bytes())
    }

    /// Fails if the user's rules have changed since the commands were queued, and now forbid one.
    pub fn commands<'a>(&self, policy: &'a Policy) -> Result<Vec<AsideCommand<'a>>, String> {
        let parse = |(command, database): &(Command, u32)| {
            let info = policy.find(command.args()).ok_or("ERR Redis no longer has a command")?;
            policy.authorise(info, command.args())?;
            Ok(policy.keys.aside_command(info, command.args(), *database))
        };
        self.commands.iter().map(parse).collect()
    }
}
