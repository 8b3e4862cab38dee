//! A client's commands inside one MULTI, between the scripts that check their `aside` keys. No I/O.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;

use super::checks::{Checks, Unchecked, Verdict, Verdicts};
use super::command::{AsideCommand, Databases};
use super::effect::{Write, is_for_collections};
use super::ledger::Ledger;
use super::open_misses::OpenMisses;
use crate::redis::{Call, Login};
use crate::resp;
use crate::resp::{Frame, Protocol, Writer, elements};
use crate::trust::leases::AckRequest;

const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";

/// The state of the connection that carries a transaction.
#[derive(Clone)]
pub struct Session {
    pub protocol: Protocol,
    pub databases: Databases,
    /// The database that is selected after the client's commands.
    pub ends_in: u32,
    /// Set if the connection has the proxy's login, and Redis must run the client's commands under
    /// the client's. Those two logins, in that order.
    pub logins: Option<(Login, Login)>,
}

pub struct Transaction<'a> {
    pub commands: &'a [AsideCommand<'a>],
    session: &'a Session,
    pub checks: Checks<'a>,
    pub acks: AckRequest,
}

/// A transaction as it is sent, from MULTI to EXEC.
pub struct Encoded<'a> {
    pub commands: Vec<Cow<'a, [u8]>>,
    /// Where EXEC's reply has the verdicts, and the first of the client's replies.
    verdicts: std::ops::Range<usize>,
    first_reply: usize,
}

pub struct Outcome {
    /// One for each command.
    pub replies: Vec<Bytes>,
    pub unchecked: Option<Unchecked>,
}

impl<'a> Transaction<'a> {
    pub fn new(
        ledger: &'a Ledger,
        misses: &'a OpenMisses,
        commands: &'a [AsideCommand<'a>],
        session: &'a Session,
    ) -> Self {
        let checks = Checks::new(ledger, misses, commands.iter().flat_map(|command| &command.keys));
        let acks = match checks.only_read() {
            true => AckRequest::default(),
            false => ledger.links.shards_of(checks.written_keys()).ask_for_acks(),
        };
        Self { commands, session, checks, acks }
    }

    /// With `load_script`, the first check carries the script's text, so that none can find it
    /// missing. That costs Redis more time than the check does.
    pub fn encode(&self, load_script: bool, waited: Duration) -> Encoded<'a> {
        let Session { databases: Databases { selected, mapped }, ends_in, logins, .. } =
            self.session;
        let (before, after) = (self.checks.before(waited), self.checks.after(self.acks.text()));
        let mut load_script = load_script;
        let mut encode = |call: &Call| match std::mem::take(&mut load_script) {
            true => call.with_text().into(),
            false => call.by_digest().into(),
        };
        let select = |from: &u32, to: &u32| {
            (from != to).then(|| resp::command(&["SELECT", &to.to_string()]).into())
        };

        let mut inner: Vec<Cow<[u8]>> = Vec::new();
        inner.extend(select(selected, mapped));
        let mut verdicts = inner.len()..inner.len() + before.len();
        inner.extend(before.iter().map(&mut encode));
        inner.extend(select(mapped, selected));
        inner.extend(logins.as_ref().map(|(_, client)| client.auth_command().into()));
        let first_reply = inner.len();
        inner.extend(self.commands.iter().map(|command| command.args().bytes().into()));
        inner.extend(logins.as_ref().map(|(proxy, _)| proxy.auth_command().into()));
        if !after.is_empty() {
            inner.extend(select(ends_in, mapped));
            verdicts = inner.len()..inner.len() + after.len();
            inner.extend(after.iter().map(&mut encode));
            inner.extend(self.checks.fallbacks().iter().map(|call| call.with_text().into()));
            inner.extend(select(mapped, ends_in));
        }
        inner.insert(0, MULTI.into());
        inner.push(EXEC.into());
        Encoded { commands: inner, verdicts, first_reply }
    }

    /// Takes EXEC's reply apart. `None` if the transaction did not run.
    pub fn decode(&self, sent: &Encoded, exec_reply: &Bytes) -> Option<Outcome> {
        let all: Vec<_> =
            elements(exec_reply)?.into_iter().map(|e| exec_reply.slice_ref(e)).collect();
        let parse = |reply| Frame::parse(reply).unwrap_or(Frame::Nil);
        let checks: Vec<_> = all.get(sent.verdicts.clone())?.iter().map(parse).collect();
        let replies = all.get(sent.first_reply..sent.first_reply + self.commands.len())?;
        Some(self.conclude(replies, &checks))
    }

    /// Corrects the commands' replies by what the last check has answered.
    pub fn conclude(&self, replies: &[Bytes], checks: &[Frame]) -> Outcome {
        let (verdicts, unchecked) = match self.checks.verdicts(checks) {
            Ok(verdicts) => (verdicts, None),
            Err(cause) => (Verdicts::default(), Some(cause)),
        };
        let correct = |(command, reply): (&AsideCommand, &Bytes)| {
            let is_collection = is_for_collections(command.info);
            for key in command.keys.iter().filter(|key| verdicts.of(key) == Verdict::Miss) {
                if is_collection {
                    self.checks
                        .misses
                        .note_missing_collection(&key.name, key.route.config.fill_timeout);
                }
            }
            let mut written = command.keys.iter().filter(|key| key.effect.write != Write::None);
            let dropped = written.clone().next().is_some()
                && written.all(|key| verdicts.of(key) == Verdict::Dropped);
            let mut declined = Vec::new();
            let out = &mut Writer::new(&mut declined, self.session.protocol);
            match dropped && !reply.starts_with(b"-") && command.write_not_stored(reply, out) {
                true => declined.into(),
                false => reply.clone(),
            }
        };
        Outcome { replies: self.commands.iter().zip(replies).map(correct).collect(), unchecked }
    }
}
