//! MULTI and WATCH. Mapped commands are queued here and become one Postgres transaction; the others
//! are queued in Redis, on the client's own connection, unless `aside` keys make them wait here.

mod exec;
mod held;
mod watch;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use self::held::Held;
pub use self::watch::Watches;
use super::client::{Client, Hangup};
use super::mapped::{Context, wrong_arity};
use super::own::{Expect, Handling, Own};
use super::split::{Join, NOT_ATOMIC, Split};
use crate::mapping::schema::Schema;
use crate::mapping::unit::{Reach, Step};
use crate::redis::commands::{CommandInfo, Role};
use crate::redis::{Login, RedisError};
use crate::resp;
use crate::resp::{Args, Command, Writer, parse_integer};

/// What a queued command costs beyond its bytes.
const QUEUED_OVERHEAD: usize = 200;

pub struct Multi {
    pub schema: Arc<Schema>,
    pub aborted: bool,
    /// Whether Redis is in MULTI too, which it need not be until a plain command comes.
    pub on_redis: bool,
    /// The database in which the commands from here on will run.
    database: u32,
    held: Held,
    /// The MULTI as the client spelled it, which MONITOR shows.
    opening: Vec<u8>,
    order: Vec<Queued>,
    steps: Vec<Step>,
    writes_rows: bool,
    writes_plain: bool,
    writes_aside: bool,
    /// Redis mostly refuses such a command. If it does not, the command may write.
    has_unknown_command: bool,
    /// A subscription may have several replies, which shifts those of the commands after it.
    subscribes: bool,
    bytes: usize,
}

impl Multi {
    /// Opens Redis's transaction, with what has been held but for the last `except` commands.
    fn begin_on(&mut self, own: &mut Own, except: usize) {
        if !std::mem::replace(&mut self.on_redis, true) {
            own.send(&self.opening, Expect::MultiStart);
            let held = self.held.encoded();
            let count = held.len() - except;
            held.take(count).for_each(|command| own.send(command, muted()));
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
        let database = self.multi.as_ref().map_or(self.login.database, |multi| multi.database);
        database == self.shared.engine.backends.endpoint.own_login.database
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
            database: self.login.database,
            held: Held::new(&context.schema),
            opening: args.bytes().to_vec(),
            order: Vec::new(),
            steps: Vec::new(),
            writes_rows: false,
            writes_plain: false,
            writes_aside: false,
            has_unknown_command: false,
            subscribes: false,
            bytes: 0,
        }));
        self.reply(|writer| writer.ok());
    }

    /// `info` is `None` for a command that Redis is not known to have.
    pub(super) async fn queue_plain(
        &mut self,
        context: &Context,
        info: Option<&CommandInfo>,
        args: Args<'_>,
    ) {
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
        let Some(multi) = &self.multi else { return };
        // Redis refuses a command with the wrong number of arguments, and says why.
        let runnable = info.filter(|info| info.arity_fits(args.len()) && !info.is_container());
        let command = runnable.map(|info| context.aside_command(info, args, multi.database));
        let writes_plain = command.is_some_and(|command| {
            command.info.writes && (command.has_plain_keys || command.keys.is_empty())
        });
        if !self.admit(false, writes_plain, args.bytes().len())
            || !self.queue_for_redis(context, info, args, true).await
        {
            return;
        }
        let selected = args.get(1).and_then(parse_integer).filter(|_| role == Select);
        let selected = selected.and_then(|number| u32::try_from(number).ok());
        let exists = match selected {
            Some(database) => self.has_database(database).await,
            None => Ok(false),
        };
        let Some(multi) = &mut self.multi else { return };
        multi.order.push(queued);
        multi.has_unknown_command |= info.is_none();
        multi.subscribes |= matches!(role, Subscribe | Unsubscribe);
        multi.aborted |= exists.is_err();
        multi.database = selected.filter(|_| exists.unwrap_or(false)).unwrap_or(multi.database);
    }

    /// Whether a queued SELECT will succeed. Redis says so only at EXEC, which is too late for the
    /// commands after it.
    async fn has_database(&self, database: u32) -> Result<bool, RedisError> {
        let (endpoint, highest) =
            (&self.shared.engine.backends.endpoint, &self.shared.highest_database);
        if database > highest.load(Relaxed) {
            match endpoint.connect(&Login { database, ..self.login.clone() }).await {
                Err(error) if error.has_code(&["ERR"]) => return Ok(false),
                connected => connected.map(|_| highest.fetch_max(database, Relaxed))?,
            };
        }
        Ok(true)
    }

    pub(super) async fn queue_mapped(
        &mut self,
        context: &Context,
        info: &CommandInfo,
        Split { step, plain }: Split,
    ) {
        let (reach, size) = (step.reach(), step.command.args().bytes().len());
        if !self.admit(reach == Reach::Row, plain.is_some() && reach > Reach::Nothing, size) {
            return;
        }
        if let Some((command, _)) = &plain
            && !self.queue_for_redis(context, Some(info), command.args(), false).await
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
        let writes_rows = multi.writes_rows || writes_rows;
        let writes_plain = multi.writes_plain || writes_plain;
        multi.bytes += size + QUEUED_OVERHEAD;
        let config = &self.shared.config;
        if writes_rows && writes_plain && !config.allow_non_atomic_multi {
            self.refuse(NOT_ATOMIC);
            return false;
        }
        if multi.bytes > config.limits.max_request_buffer {
            self.refuse("ERR the transaction exceeds limits.max_request_buffer");
            return false;
        }
        (multi.writes_rows, multi.writes_plain) = (writes_rows, writes_plain);
        true
    }

    /// Sends a command to Redis's transaction, or holds it until EXEC. With `answer`, the client is
    /// told how that went. Returns false if it has refused the command.
    async fn queue_for_redis(
        &mut self,
        context: &Context,
        info: Option<&CommandInfo>,
        args: Args<'_>,
        answer: bool,
    ) -> bool {
        let is_watching = self.watches.on_redis;
        let Some(multi) = &mut self.multi else { return false };
        let could_be_held = multi.held.push(context, info, args, multi.database);
        multi.writes_aside |= multi.held.has_aside_keys() && info.is_some_and(|info| info.writes);
        if could_be_held && multi.held.has_aside_keys() && multi.on_redis {
            self.restart_on_redis(is_watching).await;
        }
        let Some(multi) = &mut self.multi else { return false };
        // Redis could not take a watched transaction back without forgetting the watches.
        if could_be_held && (multi.held.has_aside_keys() || is_watching && !multi.on_redis) {
            if answer {
                self.reply(|writer| writer.simple("QUEUED"));
            }
            return true;
        }
        multi.aborted |= multi.held.has_aside_keys();
        if let Err(error) = self.open_own().await {
            self.refuse(&error.unsent());
            return false;
        }
        let Some((own, multi)) = self.own.as_mut().zip(self.multi.as_mut()) else { return false };
        multi.begin_on(own, usize::from(could_be_held));
        let handling =
            Handling { muted: self.muted || !answer, queued: true, ..Handling::default() };
        own.send(args.bytes(), Expect::Reply(handling));
        true
    }

    /// Takes back what Redis has queued, since the checks of `aside` keys must come before it.
    async fn restart_on_redis(&mut self, is_watching: bool) {
        let is_intact = self.drain_own().await.is_ok();
        let Some((own, multi)) = self.own.as_mut().zip(self.multi.as_mut()) else { return };
        multi.aborted |= !is_intact || own.queue_failed || is_watching || !multi.held.is_complete();
        multi.on_redis = false;
        own.send(&resp::command(&["DISCARD"]), Expect::MUTED);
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
