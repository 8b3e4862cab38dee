//! MULTI, EXEC, DISCARD and WATCH: whether each may run now, and what it starts or ends.

use super::multi::Multi;
use super::state::Transaction;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::Args;
use crate::server::connection::{CommandResult, Relay, Session};
use crate::server::routing::{Policy, errors};
use crate::server::shared::Shared;

pub async fn run(
    shared: &Shared,
    session: &mut Session,
    relay: &mut Relay,
    transaction: &mut Transaction,
    policy: &Policy,
    info: &CommandInfo,
    args: Args<'_>,
) -> CommandResult {
    let is_open = transaction.is_open();
    if let Err(refusal) = check(policy, is_open, info, args) {
        if info.role != Role::Exec {
            return Err(refusal.into());
        }
        transaction.discard(&mut relay.redis);
        let cause = refusal.trim_start_matches("ERR ");
        return Err(format!("EXECABORT Transaction discarded because of: {cause}").into());
    }
    // As in Redis, a command that is merely out of place does not abort the transaction.
    let out_of_place = match info.role {
        Role::Multi if is_open => "ERR MULTI calls can not be nested",
        Role::Multi => {
            transaction.begin(Multi::new(&policy.keys.schema, session.login.database, args));
            relay.reply(session, |out| out.ok());
            return Ok(());
        }
        Role::Watch if is_open => "ERR WATCH inside MULTI is not allowed",
        Role::Watch => {
            let watches = transaction.watches();
            return watches.watch(&shared.engine, session, relay, policy, info, args).await;
        }
        Role::Exec => match transaction.close(&mut relay.redis) {
            Some(exec) => return exec.run(shared, session, relay, policy, args).await,
            None => "ERR EXEC without MULTI",
        },
        _ if is_open => {
            transaction.discard(&mut relay.redis);
            relay.reply(session, |out| out.ok());
            return Ok(());
        }
        _ => "ERR DISCARD without MULTI",
    };
    relay.reply(session, |out| out.error(out_of_place));
    Ok(())
}

fn check(policy: &Policy, is_open: bool, info: &CommandInfo, args: Args) -> Result<(), String> {
    if !info.arity_fits(args.len()) {
        return Err(errors::wrong_arity(&info.name));
    }
    if info.no_multi && is_open {
        return Err(format!("ERR Command '{}' not allowed inside a transaction", info.name));
    }
    match &policy.user {
        // WATCH is checked key by key, here or in Redis.
        Some(user) if info.role != Role::Watch => user.check(info, args),
        _ => Ok(()),
    }
}
