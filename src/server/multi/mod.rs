//! MULTI and WATCH. Mapped commands are queued here and become one Postgres transaction; the others
//! are queued in Redis, on the client's own connection.

mod exec;
mod watch;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use self::watch::Watches;
use super::client::{Client, Hangup};
use super::mapped::{Context, wrong_arity};
use super::own::{Expect, Handling, Own};
use super::split::{Join, NOT_ATOMIC, Split};
use crate::mapping::schema::Schema;
use crate::mapping::unit::{Reach, Step};
use crate::redis::commands::{CommandInfo, Role};
use crate::redis::{Login, RedisError};
use crate::resp::{self, Args, Command, Writer, parse_integer};

/// What a queued command costs beyond its bytes.
const QUEUED_OVERHEAD: usize = 200;

pub struct Multi {
    pub schema: Arc<Schema>,
    pub aborted: bool,
    /// Whether Redis is in MULTI too, which it need not be until a plain command comes.
    pub on_redis: bool,
    /// Whether the commands from here on may run in the mapped database.
    mapped_database: bool,
    /// The MULTI as the client spelled it, which MONITOR shows.
    opening: Vec<u8>,
    order: Vec<Queued>,
    steps: Vec<Step>,
    writes_rows: bool,
    writes_plain: bool,
    /// A subscription may have several replies, which shifts those of the commands after it.
    subscribes: bool,
    bytes: usize,
}

impl Multi {
    fn begin_on(&mut self, own: &mut Own) {
        if !std::mem::replace(&mut self.on_redis, true) {
            own.send(&self.opening, Expect::MultiStart);
        }
    }
}

enum Queued {
    Plain,
    /// A plain command whose reply the proxy must see.
    Noted(Role, Command),
    Mapped,
    Both(Join),
}

fn muted() -> Expect {
    Expect::Reply(Handling { muted: true, queued: true, ..Handling::default() })
}

impl Client {
    pub(super) fn database_in_effect_is_mapped(&self) -> bool {
        self.multi.as_ref().map_or_else(|| self.in_mapped_database(), |multi| multi.mapped_database)
    }

    pub(super) async fn run_transaction_command(
        &mut self,
        context: &Context,
        info: &CommandInfo,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        // WATCH is checked key by key, here or in Redis.
        let user = context.user.as_ref().filter(|_| info.role != Role::Watch);
        let refusal = match info.arity_fits(args.len()) {
            true if info.no_multi && self.multi.is_some() => {
                Some(format!("ERR Command '{}' not allowed inside a transaction", info.name))
            }
            true => user.and_then(|user| user.check(info, args).err()),
            false => Some(wrong_arity(&info.name)),
        };
        if let Some(mut refusal) = refusal {
            if info.role == Role::Exec {
                let multi = self.multi.take();
                self.abandon(multi.is_some_and(|multi| multi.on_redis));
                let cause = refusal.trim_start_matches("ERR ");
                refusal = format!("EXECABORT Transaction discarded because of: {cause}");
            }
            self.refuse(&refusal);
            return Ok(());
        }
        match (info.role, self.multi.take()) {
            (Role::Multi, None) => self.begin_multi(context, args),
            (Role::Watch, None) => return self.watch(context, info, args).await,
            (Role::Exec, Some(multi)) => return self.exec(context, *multi, args).await,
            (Role::Discard, Some(multi)) => {
                self.abandon(multi.on_redis);
                self.reply(|writer| writer.ok());
            }
            (role, multi) => {
                self.multi = multi;
                let error = match role {
                    Role::Multi => "ERR MULTI calls can not be nested",
                    Role::Watch => "ERR WATCH inside MULTI is not allowed",
                    Role::Exec => "ERR EXEC without MULTI",
                    _ => "ERR DISCARD without MULTI",
                };
                self.reply(|writer| writer.error(error));
            }
        }
        Ok(())
    }

    fn conclude(&mut self, write: impl FnOnce(&mut Writer)) -> Result<(), Hangup> {
        self.reply(write);
        Ok(())
    }

    fn begin_multi(&mut self, context: &Context, args: Args) {
        self.multi = Some(Box::new(Multi {
            schema: context.schema.clone(),
            aborted: false,
            on_redis: false,
            mapped_database: self.in_mapped_database(),
            opening: args.bytes().to_vec(),
            order: Vec::new(),
            steps: Vec::new(),
            writes_rows: false,
            writes_plain: false,
            subscribes: false,
            bytes: 0,
        }));
        self.reply(|writer| writer.ok());
    }

    /// `info` is `None` for a command that Redis is not known to have.
    pub(super) async fn queue_plain(&mut self, info: Option<&CommandInfo>, args: Args<'_>) {
        use Role::*;
        let role = info.map_or(Plain, |info| info.role);
        let refused = match role {
            ClientReply | Replicate | Auth => true,
            Hello if args.len() > 2 => true,
            Hello | Select | ClientTracking => {
                self.multi.as_ref().is_some_and(|multi| multi.subscribes)
            }
            _ => false,
        };
        if refused {
            return self.refuse("ERR Command not allowed inside a transaction");
        }
        let changes_session = matches!(
            role,
            Hello | Select | ClientTracking | Client | Monitor | Subscribe | Unsubscribe
        );
        let noted = changes_session
            || self.polishes(role)
            || matches!(role, Keys | Scan | DbSize | RandomKey);
        let queued = if noted { Queued::Noted(role, args.to_command()) } else { Queued::Plain };
        let handling = Handling { muted: self.muted, queued: true, ..Handling::default() };
        let writes = info.is_none_or(|info| info.writes);
        if self.admit(false, writes, args.bytes().len())
            && self.send_queued(args, Expect::Reply(handling)).await
        {
            let selected = args.get(1).and_then(parse_integer).filter(|_| role == Select);
            let enters_mapped = match selected.and_then(|number| u32::try_from(number).ok()) {
                Some(database) => self.would_enter_mapped(database).await,
                None => Ok(None),
            };
            let Some(multi) = &mut self.multi else { return };
            multi.order.push(queued);
            multi.subscribes |= matches!(role, Subscribe | Unsubscribe);
            multi.aborted |= enters_mapped.is_err();
            multi.mapped_database = enters_mapped.ok().flatten().unwrap_or(multi.mapped_database);
        }
    }

    /// Whether a queued SELECT leads to the mapped database, or `None` if it will fail. Redis says so
    /// only at EXEC, which is too late for the commands after it.
    async fn would_enter_mapped(&self, database: u32) -> Result<Option<bool>, RedisError> {
        let (endpoint, highest) = (&self.shared.cache.endpoint, &self.shared.highest_database);
        if database > highest.load(Relaxed) {
            match endpoint.connect(&Login { database, ..self.login.clone() }).await {
                Err(error) if error.has_code(&["ERR"]) => return Ok(None),
                connected => connected.map(|_| highest.fetch_max(database, Relaxed))?,
            };
        }
        Ok(Some(database == endpoint.own_login.database))
    }

    pub(super) async fn queue_mapped(&mut self, Split { step, plain }: Split) {
        let (reach, size) = (step.reach(), step.command.args().bytes().len());
        if !self.admit(reach == Reach::Row, plain.is_some() && reach > Reach::Nothing, size) {
            return;
        }
        if let Some((command, _)) = &plain
            && !self.send_queued(command.args(), muted()).await
        {
            return;
        }
        if let Some(multi) = &mut self.multi {
            multi.order.push(plain.map_or(Queued::Mapped, |(_, join)| Queued::Both(join)));
            multi.steps.push(step);
        }
        self.reply(|writer| writer.simple("QUEUED"));
    }

    /// Refuses the command, and returns false, if the transaction cannot take it.
    fn admit(&mut self, writes_rows: bool, writes_plain: bool, size: usize) -> bool {
        let Some(multi) = &mut self.multi else { return false };
        multi.writes_rows |= writes_rows;
        multi.writes_plain |= writes_plain;
        multi.bytes += size + QUEUED_OVERHEAD;
        let config = &self.shared.config;
        let refusal = match () {
            () if multi.writes_rows && multi.writes_plain && !config.allow_non_atomic_multi => {
                NOT_ATOMIC
            }
            () if multi.bytes > config.limits.max_request_buffer => {
                "ERR the transaction exceeds limits.max_request_buffer"
            }
            () => return true,
        };
        self.refuse(refusal);
        false
    }

    async fn send_queued(&mut self, args: Args<'_>, expect: Expect) -> bool {
        if let Err(error) = self.open_own().await {
            self.refuse(&error.unsent());
            return false;
        }
        let Some((own, multi)) = self.own.as_mut().zip(self.multi.as_mut()) else { return false };
        multi.begin_on(own);
        own.send(args.bytes(), expect);
        true
    }

    /// Ends the transaction and its watches, with nothing run.
    fn abandon(&mut self, begun_on_redis: bool) {
        let watching = std::mem::take(&mut self.watches).on_redis;
        if let Some(own) = self.own.as_mut().filter(|_| begun_on_redis || watching) {
            own.send(
                &resp::command(&[if begun_on_redis { "DISCARD" } else { "UNWATCH" }]),
                muted(),
            );
        }
    }
}
