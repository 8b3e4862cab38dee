//! Runs one command of any kind.

use bytes::Bytes;

use super::client::{Client, Hangup, ReplyMode};
use super::flush::would_empty_queue;
use super::mapped::{Context, MAX_SHARED_COMMAND, Verdict, can_share};
use super::own::{Expect, Handling};
use super::split::Split;
use super::unnamed_keys;
use crate::mapping::unit::Unit;
use crate::redis::RedisError;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::{Args, Protocol, Writer};

impl Client {
    pub(super) async fn context(&mut self) -> Context {
        let shared = &self.shared;
        let mut rules = Option::clone(&shared.rules.current());
        if rules.is_none() && Box::pin(shared.rules.refresh(true)).await.is_ok() {
            rules = Option::clone(&shared.rules.current());
        }
        self.authenticated |= rules.as_ref().is_some_and(|rules| rules.open);
        let held = self.multi.as_ref().map(|multi| multi.schema.clone());
        let other_claims = shared.engine.backends.ownership.others();
        let schema = held.unwrap_or_else(|| match &other_claims {
            Some(claims) => claims.add_stand_ins(shared.engine.backends.schema.current()),
            None => shared.engine.backends.schema.current(),
        });
        let has_maps = !schema.routes.is_empty() || other_claims.is_some();
        Context {
            user: rules.as_ref().and_then(|rules| rules.user(&self.login)).cloned(),
            maps_apply: has_maps && self.database_in_effect_is_mapped(),
            mapped_database: shared.engine.backends.endpoint.own_login.database,
            paused: shared.engine.backends.endpoint.pause.is_on(),
            is_watching: self.watches.on_redis,
            names: shared.engine.backends.names.clone(),
            schema,
            other_claims,
            rules,
        }
    }

    pub(super) async fn dispatch(
        &mut self,
        context: &Context,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        self.muted = self.reply_mode != ReplyMode::On;
        if self.reply_mode == ReplyMode::SkipNext {
            self.reply_mode = ReplyMode::On;
        }
        let info = context.find(args);
        let outcome = match info {
            _ if context.rules.is_none() => {
                self.refuse("ERR Redis has not been reached yet");
                Ok(())
            }
            Some(info) => self.run_known(context, info, args).await,
            None => self.run_unknown(context, args).await,
        };
        self.muted = false;
        if self.multi.is_none() && info.is_none_or(|info| info.role != Role::ClientCaching) {
            self.caching = None;
        }
        outcome
    }

    async fn run_unknown(&mut self, context: &Context, args: Args<'_>) -> Result<(), Hangup> {
        // What a browser sends when a web page aims it at this port. Redis hangs up too.
        if args.is(0, "post") || args.is(0, "host:") {
            return Err(Hangup);
        }
        if args[0].len() > 3 && args[0][..3].eq_ignore_ascii_case(b"tl.") {
            return self.run_extra(context, args).await;
        }
        // A module loaded since the command table was read may have added it.
        if context.may_name_mapped_key(args) {
            let name = String::from_utf8_lossy(&args[0][..args[0].len().min(128)]);
            self.refuse(&format!(
                "ERR unknown command '{name}', which has no meaning on a mapped key"
            ));
            return Ok(());
        }
        match self.multi {
            Some(_) => self.queue_plain(context, None, args).await,
            None => self.forward_own(args, false).await,
        }
        Ok(())
    }

    async fn run_known(
        &mut self,
        context: &Context,
        info: &CommandInfo,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        let fits = info.arity_fits(args.len());
        let only_subscribing = self.login.protocol == Protocol::Resp2
            && self.own.as_ref().is_some_and(|own| own.is_subscribed());
        match info.role {
            Role::Quit => {
                self.drain_own().await?;
                self.reply(|writer| writer.ok());
                return Err(Hangup);
            }
            Role::Reset if fits => return self.change_session(context, info, args).await,
            role if only_subscribing
                && fits
                && !matches!(role, Role::Subscribe | Role::Unsubscribe)
                && info.name != "ping" =>
            {
                self.refuse(&format!(
                    "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / \
                     RESET are allowed in this context",
                    info.name
                ));
                return Ok(());
            }
            _ if !self.authenticated && !info.no_auth && fits => {
                self.refuse("NOAUTH Authentication required.");
                return Ok(());
            }
            Role::Sort | Role::SwapDb if fits => {
                self.drain_own().await?;
                let endpoint = &self.shared.engine.backends.endpoint;
                if let Some(error) = unnamed_keys::refusal(endpoint, context, info, args).await {
                    self.refuse(&error);
                    return Ok(());
                }
            }
            Role::Client if info.admin && fits => self.note_pause(context, info, args),
            Role::Multi | Role::Exec | Role::Discard | Role::Watch => {
                return self.run_transaction_command(context, info, args).await;
            }
            _ => {}
        }
        match context.judge(info, args, self.shared.config.allow_non_atomic_multi) {
            Verdict::Refused(error) => self.refuse(&error),
            Verdict::Mapped(split) if self.multi.is_some() => {
                self.queue_mapped(context, info, split).await
            }
            Verdict::Mapped(split) => return self.run_mapped(context, info, split).await,
            Verdict::Plain
                if fits && would_empty_queue(&self.shared.engine, context, info).await =>
            {
                return self.run_sparing_queue(context, info, args).await;
            }
            Verdict::Plain | Verdict::Aside if self.multi.is_some() => {
                self.queue_plain(context, Some(info), args).await
            }
            Verdict::Aside => {
                let command = context.aside_command(info, args, self.login.database);
                return self.dispatch_aside(context, command).await;
            }
            Verdict::Plain => return self.run_plain(context, info, args).await,
        }
        Ok(())
    }

    async fn run_mapped(
        &mut self,
        context: &Context,
        info: &CommandInfo,
        Split { step, plain }: Split,
    ) -> Result<(), Hangup> {
        self.drain_own().await?;
        let unit = Unit::single(step);
        self.track(&unit).await?;
        let reply =
            self.shared.engine.execute(context.schema.clone(), unit, self.login.protocol).await;
        let Some((command, join)) = plain.filter(|_| !reply.starts_with(b"-")) else {
            self.reply(|writer| writer.raw(&reply));
            return Ok(());
        };
        let rest = context.aside_command(info, command.args(), self.login.database);
        let answer = if rest.keys.is_empty() {
            self.ask(command.args()).await?
        } else {
            self.track_aside(&rest).await?;
            Ok(self.run_aside(context, &[rest]).await.swap_remove(0))
        };
        match answer {
            Ok(plain) => self.reply(|writer| join.write(&reply, &plain, writer)),
            Err(error) => self.reply(|writer| writer.error(&error.lost())),
        }
        Ok(())
    }

    pub(super) async fn run_plain(
        &mut self,
        context: &Context,
        info: &CommandInfo,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        use Role::*;
        match info.role {
            Auth | Hello | Select | ClientInfoSetter | ClientReply | ClientTracking | Monitor => {
                return self.change_session(context, info, args).await;
            }
            Subscribe | Unsubscribe => return self.subscribe(info, args).await,
            Replicate => return self.tunnel(args).await,
            Unwatch => self.watches = Default::default(),
            ClientCaching => self.caching = Some(Box::new(args.to_command())),
            Wait if (self.lane.is_some() || !self.pinned) && !self.catch_up_with_lane().await? => {
                return self.wait_as_proxy(context, info, args).await;
            }
            // Redis never answers these, and ignores them from any client but a replica.
            Client
                if info.name == "replconf"
                    && (args.is(1, "ack") || args.is(1, "getack"))
                    && args.len() % 2 == 1 =>
            {
                return Ok(());
            }
            _ => {}
        }
        let changes_rules = info.role == Acl
            || matches!(info.name.as_str(), "config|set" | "module|load" | "module|loadex");
        let shareable = can_share(info)
            || matches!(info.role, Keys | Scan | DbSize | RandomKey | Move | Copy | Sort);
        let on_lane = shareable
            && !self.pinned
            && !context.paused
            && args.bytes().len() <= MAX_SHARED_COMMAND;
        if !on_lane && !changes_rules && !self.polishes(info.role) {
            self.forward_own(args, info.blocking || info.role == Wait).await;
            self.pinned |= self.own.is_some()
                && (info.blocking || matches!(info.role, Client | ClientCaching | Wait));
            return Ok(());
        }
        let reply =
            if on_lane { self.ask(args).await? } else { self.ask_own(args.bytes()).await? };
        let mut polished = Vec::new();
        match reply {
            Ok(reply) => self.polish(info.role, &reply, false, &mut polished).await,
            Err(error) => Writer::new(&mut polished, self.login.protocol).error(&error.lost()),
        }
        if changes_rules {
            let _ = self.shared.rules.refresh(info.name.starts_with("module")).await;
        }
        self.reply(|writer| writer.raw(&polished));
        Ok(())
    }

    /// Sends a command that could share a connection, and returns its reply.
    async fn ask(&mut self, args: Args<'_>) -> Result<Result<Bytes, RedisError>, Hangup> {
        self.drain_own().await?;
        if self.pinned || !self.authenticated || args.bytes().len() > MAX_SHARED_COMMAND {
            return self.ask_own(args.bytes()).await;
        }
        Ok(match self.lane().await {
            Ok(lane) => lane.send([args.bytes()]).await,
            Err(error) => Err(error),
        })
    }

    /// The reply is relayed when it comes; the client's next commands need not wait for it.
    pub(super) async fn forward_own(&mut self, args: Args<'_>, blocking: bool) {
        let handling = Handling { muted: self.muted, blocking, ..Handling::default() };
        match self.open_own().await {
            Ok(own) => own.send(args.bytes(), Expect::Reply(handling)),
            Err(error) => self.refuse(&error.unsent()),
        }
    }

    async fn subscribe(&mut self, info: &CommandInfo, args: Args<'_>) -> Result<(), Hangup> {
        self.drain_own().await?;
        let own = match self.open_own().await {
            Ok(own) => own,
            Err(error) => {
                self.refuse(&error.unsent());
                return Ok(());
            }
        };
        let confirmations = match (args.len() - 1, info.name.as_str()) {
            (0, "unsubscribe") => own.subscriptions.channels,
            (0, "punsubscribe") => own.subscriptions.patterns,
            (0, _) => own.subscriptions.shards,
            (named, _) => named,
        };
        own.send(args.bytes(), Expect::Confirmations(confirmations.max(1)));
        self.pinned = true;
        self.drain_own().await
    }
}
