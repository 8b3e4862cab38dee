//! SUBSCRIBE, UNSUBSCRIBE and their kin, which Redis answers once for each channel.

use crate::redis::commands::CommandInfo;
use crate::resp::Args;
use crate::server::connection::{CommandResult, Expect, Relay, Session};

pub async fn run(
    session: &Session,
    relay: &mut Relay,
    info: &CommandInfo,
    args: Args<'_>,
) -> CommandResult {
    relay.drain(session).await?;
    let dedicated = relay.open_dedicated(session).await.map_err(|error| error.unsent())?;
    let confirmations = match info.properties.unsubscribes_from {
        Some(kind) if args.len() == 1 => dedicated.subscriptions(kind),
        _ => args.len() - 1,
    };
    dedicated.send(args.bytes(), Expect::Confirmations(confirmations.max(1)));
    relay.redis.pin();
    Ok(relay.drain(session).await?)
}
