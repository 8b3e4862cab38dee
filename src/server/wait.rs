//! WAIT covers the writes of its own connection, and a client's may have gone over a shared one.
//! Any replicated command, such as a PUBLISH, moves a connection's mark past them.

use super::client::{Client, Hangup};
use super::mapped::Context;
use super::own::{Expect, Own};
use crate::redis::Login;
use crate::redis::commands::CommandInfo;
use crate::resp;
use crate::resp::Args;

impl Client {
    fn marker(&self) -> Vec<u8> {
        resp::command(&[
            "PUBLISH",
            &format!("{}wait", self.shared.engine.backends.names.prefix),
            "",
        ])
    }

    /// Returns false if the client's user may not publish.
    pub(super) async fn catch_up_with_lane(&mut self) -> Result<bool, Hangup> {
        let caught_up = self.ask_own(&self.marker()).await?.is_ok_and(|reply| reply[0] != b'-');
        self.lane.take_if(|_| caught_up);
        Ok(caught_up)
    }

    /// Waits on a connection of the proxy's, if the client's user may run the command.
    pub(super) async fn wait_as_proxy(
        &mut self,
        context: &Context,
        info: &CommandInfo,
        args: Args<'_>,
    ) -> Result<(), Hangup> {
        let endpoint = &self.shared.engine.backends.endpoint;
        let login = Login { protocol: self.login.protocol, ..endpoint.own_login.clone() };
        let connection = match context.authorise(info, args) {
            Ok(()) => endpoint.connect(&login).await.map_err(|error| format!("ERR Redis: {error}")),
            Err(denial) => Err(denial),
        };
        match connection {
            Ok(connection) => {
                let mut stand_in = Box::new(Own::new(connection, None));
                stand_in.send(&self.marker(), Expect::MUTED);
                let own = self.own.replace(stand_in);
                self.forward_own(args, true).await;
                let answered = self.drain_own().await;
                self.own = own;
                answered
            }
            Err(error) => {
                self.refuse(&error);
                Ok(())
            }
        }
    }
}
