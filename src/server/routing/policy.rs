//! The maps and access rules that hold for one client at one moment.

use std::sync::Arc;

use super::keys::KeyLookup;
use crate::copies::local_reads::Lease;
use crate::redis::acl::User;
use crate::redis::commands::CommandInfo;
use crate::redis::rules::Rules;
use crate::resp::{Args, Command};

/// It is taken afresh when input arrives, after a long wait, and after each command that runs by
/// itself, since only those can change the client's state.
pub struct Policy {
    pub keys: KeyLookup,
    /// `None` until Redis has been reached once.
    pub rules: Option<Arc<Rules>>,
    pub user: Option<Arc<User>>,
    /// While Redis is paused, a write would hold up a shared connection.
    pub paused: bool,
    /// Whether Redis watches keys for the client, which must then read what Redis has.
    pub is_watching: bool,
    /// A client with a watch must not read a value from before it.
    pub lease: Lease,
}

impl Policy {
    pub fn find(&self, args: Args) -> Option<&Arc<CommandInfo>> {
        self.rules.as_ref()?.commands.find(args)
    }

    /// Whether it is a GETEX that the local cache may answer.
    pub fn may_renew_locally(&self, info: &CommandInfo) -> bool {
        info.properties.reads_and_renews && !self.is_watching
    }

    pub fn is_unrestricted(&self) -> bool {
        self.user.as_ref().is_some_and(|user| user.is_unrestricted())
    }

    /// Applies Redis's rules for the client's user.
    #[inline]
    pub fn authorise(&self, info: &CommandInfo, args: Args) -> Result<(), String> {
        match &self.user {
            Some(user) if user.is_unrestricted() => Ok(()),
            Some(user) => {
                user.check(info, args)?;
                // The normal form must pass too, or a user confined to `user:0*` could reach every
                // row by writing its id with a leading zero.
                let normal = self.keys.with_normal_keys(info, args);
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

    /// Authorises one of the proxy's own commands as the Redis command that does the like.
    pub fn authorise_as(&self, words: &[&[u8]]) -> Result<(), String> {
        let command = Command::new(words);
        let info =
            self.find(command.args()).ok_or("NOPERM Redis lacks the command that allows this")?;
        self.authorise(info, command.args())
    }
}
