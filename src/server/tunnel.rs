//! SYNC and PSYNC, from a replica or from `redis-cli --rdb`.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::client::{Client, Hangup};
use crate::resp::Args;

impl Client {
    /// A replica's stream is not RESP, so from here on Redis's bytes are passed along unread.
    pub(super) async fn tunnel(&mut self, args: Args<'_>) -> Result<(), Hangup> {
        self.drain_own().await?;
        if let Err(error) = self.open_own().await {
            self.refuse(&error.unsent());
            return Ok(());
        }
        let mut own = self.own.take().ok_or(Hangup)?;
        let Self { wire, shared, .. } = self;
        let relay = async {
            std::future::poll_fn(|cx| wire.poll_flush(cx)).await?;
            own.wire.stream.write_all(args.bytes()).await?;
            // Nothing goes the other way: if Redis refused, it would run as commands, unchecked.
            let (mut from_client, mut to_client) = tokio::io::split(&mut wire.stream);
            tokio::select! {
                copied = tokio::io::copy(&mut own.wire.stream, &mut to_client) => copied.map(drop),
                () = async { while let Ok(1..) = from_client.read(&mut [0; 512]).await {} } => Ok(()),
            }
        };
        let _: Option<std::io::Result<()>> = shared.stop.run_until_cancelled(relay).await;
        Err(Hangup)
    }
}
