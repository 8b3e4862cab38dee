//! Commands that change a connection's state. Redis decides, on the client's own connection, and
//! the proxy takes note. While Redis is down, the last known rules decide.

use std::sync::Arc;

use super::client::{Client, Hangup, ReplyMode};
use super::mapped::Context;
use crate::redis::commands::{CommandInfo, Role};
use crate::redis::rules::Rules;
use crate::redis::{Login, RedisError};
use crate::resp;
use crate::resp::{Args, Frame, Protocol, Writer, parse_integer};

const MAX_GREETINGS: usize = 4;

impl Client {
    pub(super) async fn change_session(
        &mut self,
        context: &Context,
        info: &CommandInfo,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        self.drain_own().await?;
        // Redis keeps replying and the proxy drops the replies, so that they can still be counted.
        let is_mode = info.role == Role::ClientReply
            && args.len() == 3
            && (args.is(2, "off") || args.is(2, "skip"));
        let stand_in = is_mode.then(|| resp::command(&["CLIENT", "REPLY", "ON"]));
        let config = &self.shared.config.redis;
        let known_down =
            !context.schema.routes.is_empty() && self.shared.engine.backends.trust.links().is_err();
        let patience = if known_down { config.timeout } else { config.command_timeout };
        let in_use = self.own.as_ref().is_some_and(|own| own.in_use);
        let ask = self.ask_own(stand_in.as_deref().unwrap_or(args.bytes()));
        let answer = match tokio::time::timeout(patience, ask).await {
            Ok(answer) => answer?,
            Err(_) => {
                let error = RedisError::unavailable(format!("no answer in {patience:?}"));
                self.lose_own(&error)?;
                Err(error)
            }
        };
        let reply = match (answer, &context.rules) {
            (Ok(reply), _) => reply,
            (Err(error), Some(rules)) => self.answer_alone(rules, info.role, args, &error).into(),
            (Err(_), None) => return Err(Hangup),
        };
        self.own.iter_mut().for_each(|own| own.in_use = in_use);
        let before = (self.authenticated, self.login.username.clone(), self.login.password.clone());
        self.take_note(info.role, args, &reply).await;
        if self.authenticated
            && before != (true, self.login.username.clone(), self.login.password.clone())
        {
            self.confirm_login().await?;
        }
        if !is_mode || reply[0] == b'-' {
            self.reply(|writer| writer.raw(&reply));
        }
        Ok(())
    }

    /// Rows are served on the strength of this login, so a reply that seemed to accept it is not enough.
    async fn confirm_login(&self) -> Result<(), Hangup> {
        if self.shared.rules.current().as_ref().is_some_and(|rules| rules.accepts(&self.login)) {
            return Ok(());
        }
        let login = Login { database: 0, ..self.login.clone() };
        self.shared.engine.backends.endpoint.connect(&login).await.map(drop).map_err(|_| Hangup)
    }

    /// Mirrors what a command did to the client's own connection.
    pub(super) async fn take_note(&mut self, role: Role, args: Args<'_>, reply: &[u8]) {
        if reply[0] == b'-' {
            return;
        }
        let before = self.login.clone();
        match role {
            Role::Auth | Role::Hello => {
                self.login = self.login.after(role, args);
                self.authenticated = true;
                self.pinned |= self.own.is_some()
                    && role == Role::Hello
                    && (2..args.len()).any(|at| args.is(at, "setname"));
                let known = self
                    .shared
                    .rules
                    .current()
                    .as_ref()
                    .is_some_and(|rules| rules.accepts(&self.login));
                if !known && self.own.is_some() {
                    let _ = self.shared.rules.refresh(false).await;
                }
            }
            Role::Select => self.login = self.login.after(role, args),
            Role::Reset => self.reset(),
            Role::ClientReply if args.is(2, "on") => {
                (self.reply_mode, self.muted) = (ReplyMode::On, false)
            }
            Role::ClientReply if args.is(2, "off") => self.reply_mode = ReplyMode::Off,
            Role::ClientReply if self.reply_mode == ReplyMode::On => {
                self.reply_mode = ReplyMode::SkipNext
            }
            Role::ClientTracking => (self.tracking, self.pinned) = (args.is(2, "on"), true),
            Role::Monitor => {
                self.own.iter_mut().for_each(|own| own.monitoring = true);
                self.pinned = true;
            }
            Role::Subscribe | Role::Unsubscribe => {
                self.own.iter_mut().for_each(|own| _ = own.note_confirmation(reply));
                self.pinned = true;
            }
            Role::ClientInfoSetter if self.greetings.len() < MAX_GREETINGS => {
                self.greetings.push(args.to_command());
            }
            Role::Client | Role::ClientInfoSetter => self.pinned = true,
            _ => {}
        }
        if self.login != before {
            self.lane = None;
        }
    }

    /// Noted before Redis hears of it, so that no write slips onto a shared connection.
    pub(super) fn note_pause(&self, context: &Context, info: &CommandInfo, args: Args) {
        let pause = &self.shared.engine.backends.endpoint.pause;
        let length_ms = args.get(2).and_then(parse_integer).and_then(|ms| u64::try_from(ms).ok());
        match (info.name.as_str(), length_ms) {
            _ if context.authorise(info, args).is_err() => {}
            ("client|pause", Some(length_ms)) => pause.begin(length_ms),
            ("client|unpause", _) => pause.end(),
            _ => {}
        }
    }

    /// Redis disconnects the clients of a deleted user, and a new user may then take its name.
    pub(super) fn check_login(&mut self, context: &Context) -> Result<(), Hangup> {
        if let (Some(accepted_by), Some(rules)) = (&mut self.login_in_doubt, &context.rules)
            && accepted_by.as_ptr() != Arc::as_ptr(rules)
        {
            if self.authenticated && rules.lists_users() && !rules.accepts(&self.login) {
                return Err(Hangup);
            }
            *accepted_by = Arc::downgrade(rules);
        }
        Ok(())
    }

    fn reset(&mut self) {
        (self.login, self.authenticated) = (Login::default(), false);
        (self.multi, self.watches, self.caching) = (None, Default::default(), None);
        (self.reply_mode, self.muted, self.tracking) = (ReplyMode::On, false, false);
        if let Some(own) = &mut self.own {
            (own.subscriptions, own.monitoring) = (Default::default(), false);
        }
    }

    /// Lets a client connect while Redis is down, so that it can still read mapped keys.
    fn answer_alone(&self, rules: &Rules, role: Role, args: Args, error: &RedisError) -> Vec<u8> {
        let login = self.login.after(role, args);
        let logs_in = role == Role::Auth || (2..args.len()).any(|at| args.is(at, "auth"));
        let knows_protocol = args.get(1).is_none_or(|version| version == b"2" || version == b"3");
        let mut reply = Vec::new();
        let mut out = Writer::new(&mut reply, login.protocol);
        match role {
            _ if matches!(error, RedisError::Refused(_)) => out.error(&error.unsent()),
            Role::Auth | Role::Hello if logs_in && !rules.accepts(&login) => {
                out.error("WRONGPASS invalid username-password pair or user is disabled.");
            }
            Role::Hello if !logs_in && !self.authenticated => {
                out.error("NOAUTH Authentication required.")
            }
            Role::Hello if knows_protocol => write_hello(&rules.hello, &mut out),
            Role::Auth | Role::ClientInfoSetter => out.ok(),
            Role::Select
                if args.get(1).and_then(parse_integer)
                    == Some(self.shared.engine.backends.endpoint.own_login.database.into()) =>
            {
                out.ok()
            }
            Role::Reset => out.simple("RESET"),
            _ => out.error(&error.unsent()),
        }
        reply
    }
}

fn write_hello(known: &Frame, out: &mut Writer) {
    out.map(known.items().len() / 2);
    for pair in known.items().chunks_exact(2) {
        out.bulk(pair[0].bytes().map_or(&[], |name| name));
        match (pair[0].text(), &pair[1]) {
            (Some("proto"), _) => {
                out.integer(if out.protocol() == Protocol::Resp3 { 3 } else { 2 })
            }
            (Some("id"), _) => out.integer(0),
            (_, Frame::String(value)) => out.bulk(value),
            _ => out.array(0),
        }
    }
}
