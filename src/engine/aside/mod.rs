//! `aside` maps: the application fills the cache, and the proxy keeps stale values out.
//! lua/ledger.lua has the rule.

mod changes;
mod checks;
mod command;
mod effect;
mod getex;
mod history;
mod ledger;
mod open_misses;
mod reader;
mod renewals;
mod runner;
mod scripts;
mod transaction;

use std::sync::Arc;

use bytes::Bytes;

pub use self::changes::ChangeLog;
pub use self::command::{AsideCommand, Databases, destination};
pub use self::history::History;
use self::ledger::Ledgers;
pub use self::open_misses::OpenMisses;
pub use self::reader::{Reader, can_answer};
use self::renewals::Renewals;
pub use self::runner::{Carrier, Runner};
pub use self::transaction::{Encoded, Session};
use crate::backends::Backends;
use crate::copies::evictor::Evictor;
use crate::resp::Protocol;

pub struct Aside {
    ledgers: Ledgers,
    evictor: Arc<Evictor>,
    renewals: Arc<Renewals>,
}

impl Aside {
    pub fn new(backends: &Backends, evictor: &Arc<Evictor>, history: Arc<History>) -> Self {
        let (trust, ownership) = (backends.trust.clone(), backends.ownership.clone());
        let ledgers = Ledgers { trust, ownership, history };
        Self { ledgers, evictor: evictor.clone(), renewals: Arc::default() }
    }

    pub fn start(&self) {
        let Ledgers { trust, history, .. } = &self.ledgers;
        tokio::spawn(history.clone().note_first_trust(trust.clone()));
        tokio::spawn(self.renewals.clone().send(trust.clone(), history.clone()));
    }

    /// For one connection's reads of strings.
    pub fn reader<'a>(&'a self, misses: &'a OpenMisses) -> Reader<'a> {
        Reader { ledgers: &self.ledgers, misses }
    }

    /// For one connection's other commands.
    pub fn runner<'a>(&'a self, misses: &'a OpenMisses, session: Session) -> Runner<'a> {
        Runner { ledgers: &self.ledgers, evictor: &self.evictor, misses, session }
    }

    /// `None` if it does more than read, as when it shortens the copy's life. Redis then runs it.
    pub async fn getex(
        &self,
        misses: &OpenMisses,
        command: &AsideCommand<'_>,
        protocol: Protocol,
    ) -> Option<Bytes> {
        getex::getex(&self.reader(misses), &self.renewals, command, protocol).await
    }
}
