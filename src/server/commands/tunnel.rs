//! SYNC and PSYNC, from a replica or from `redis-cli --rdb`.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::net::Stream;
use crate::resp::Args;
use crate::server::connection::{
    ClientSocket, CommandError, CommandResult, Hangup, Relay, Session,
};
use crate::server::shutdown::Shutdown;

/// A replica's stream is not RESP, so from here on Redis's bytes are passed along unread.
pub async fn run(
    shutdown: &Shutdown,
    session: &Session,
    relay: &mut Relay,
    args: Args<'_>,
) -> CommandResult {
    relay.drain(session).await?;
    relay.open_dedicated(session).await.map_err(|error| error.unsent())?;
    let mut dedicated = relay.redis.replace_dedicated(None).ok_or(Hangup)?;
    let copying = copy(dedicated.stream(), &mut relay.socket, args.bytes());
    let _ = shutdown.token().run_until_cancelled(copying).await;
    Err(CommandError::Hangup)
}

async fn copy(redis: &mut Stream, client: &mut ClientSocket, command: &[u8]) -> io::Result<()> {
    client.flush().await?;
    redis.write_all(command).await?;
    let (mut from_client, mut to_client) = tokio::io::split(client.stream());
    // Nothing goes the other way: if Redis refused, it would run as commands, unchecked.
    let discard_input = async { while let Ok(1..) = from_client.read(&mut [0; 512]).await {} };
    tokio::select! {
        copied = tokio::io::copy(redis, &mut to_client) => copied.map(drop),
        () = discard_input => Ok(()),
    }
}
