//! Commands on `aside` keys, which Redis runs between the proxy's checks.

mod blocking;
mod connection;
mod slots;

use bytes::Bytes;
use futures_util::future::join_all;

use self::connection::{Connection, DedicatedCarrier};
use super::client::{Client, Hangup};
use super::mapped::Context;
use crate::engine::aside::AsideCommand;
use crate::failure::Failure;

impl Client {
    /// Runs one command of any kind.
    pub(super) async fn dispatch_aside(
        &mut self,
        context: &Context,
        command: AsideCommand<'_>,
    ) -> Result<(), Hangup> {
        self.drain_own().await?;
        if command.info.blocking {
            return self.run_blocking_aside(context, command).await;
        }
        self.track_aside(&command).await?;
        let replies = self.run_aside(context, &[command]).await;
        self.reply(|writer| writer.raw(&replies.concat()));
        Ok(())
    }

    /// Runs commands of a pipeline, and returns the replies to the first few: at least one.
    pub(super) async fn run_aside(
        &mut self,
        context: &Context,
        commands: &[AsideCommand<'_>],
    ) -> Vec<Bytes> {
        if !commands.iter().all(|command| context.renews_from_memory(command.info)) {
            return self.send_aside(context, commands).await;
        }
        let (engine, protocol) = (&self.shared.engine, self.login.protocol);
        let reading: Vec<_> = commands
            .iter()
            .map(|getex| engine.aside.getex(&self.misses, getex, protocol))
            .collect();
        let mut replies = Vec::new();
        for (getex, reply) in commands.chunks(1).zip(join_all(reading).await) {
            match reply {
                Some(reply) => replies.push(reply),
                None => replies.extend(self.send_aside(context, getex).await),
            }
        }
        replies
    }

    async fn send_aside(&mut self, context: &Context, commands: &[AsideCommand<'_>]) -> Vec<Bytes> {
        let (shared, misses) = (self.shared.clone(), self.misses.clone());
        // The nodes of a Cluster would take them in another order.
        let on_cluster = shared.engine.backends.endpoint.cluster.is_some();
        let commands = if on_cluster { &commands[..1] } else { commands };
        let connection = match Connection::choose(self, context, commands).await {
            Ok(connection) => connection,
            Err(failure) => return vec![failure.encode()],
        };
        let runner = shared.engine.aside.runner(&misses, connection.session.clone());
        let replies = match on_cluster {
            true => {
                vec![slots::run_command(&runner, connection.link(), context, &commands[0]).await]
            }
            false => runner.run_pipeline(connection.link(), commands).await,
        };
        connection.give_back(&shared.connections);
        replies
    }

    /// Runs the part of a client's transaction that is Redis's. `None` if a watch has failed.
    pub(super) async fn exec_aside(
        &mut self,
        context: &Context,
        commands: &[AsideCommand<'_>],
        ends_in: u32,
        is_watching: bool,
    ) -> Result<Result<Option<Vec<Bytes>>, Failure>, Hangup> {
        let (shared, misses) = (self.shared.clone(), self.misses.clone());
        let has_state = is_watching || self.tracking;
        if has_state || !commands.iter().all(|command| connection::is_stateless(command.info)) {
            let mut session = connection::session(self, context, commands);
            session.ends_in = ends_in;
            let runner = shared.engine.aside.runner(&misses, session);
            let mut carrier = DedicatedCarrier::new(self, context);
            let replies = runner.run_transaction(&mut carrier, commands).await;
            return carrier.finish().map(|()| replies);
        }
        let connection = match Connection::choose(self, context, commands).await {
            Ok(connection) => connection,
            Err(failure) => return Ok(Err(failure)),
        };
        let runner = shared.engine.aside.runner(&misses, connection.session.clone());
        let replies = match shared.engine.backends.endpoint.cluster {
            Some(_) => slots::run_transaction(&runner, connection.link(), context, commands).await,
            None => runner.run_transaction(&mut connection.link(), commands).await,
        };
        connection.give_back(&shared.connections);
        Ok(replies)
    }
}
