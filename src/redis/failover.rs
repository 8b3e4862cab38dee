//! Notices that one address has come to lead to another server.
//!
//! A managed service fails over by moving its DNS name or virtual IP, and the old primary often
//! stays up as a replica. Connections to it then go on working for reads, so nothing else would
//! ever replace them.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::connection::{Connection, Connector, exchange};
use super::error::RedisError;
use super::link::{Link, NO_TIMEOUT};
use super::login::Login;
use crate::config::Address;
use crate::resp::{self, Frame};

const MAX_EARLIER_GENERATIONS: usize = 1024;

pub struct SingleAddress {
    address: Address,
    connector: Arc<Connector>,
    own_login: Login,
    state: Mutex<State>,
}

/// Connections are grouped in generations, each closed by cancelling its token.
#[derive(Default)]
struct State {
    /// A connection that is only asked what its server is. It stands for the current generation,
    /// which was opened beside it.
    witness: Option<Arc<Link>>,
    current: CancellationToken,
    /// Generations whose witness was closed. They stay open while the server is the same.
    earlier: VecDeque<CancellationToken>,
    /// A silent server may wake and take new connections, so that starts no new generation.
    witness_fell_silent: bool,
    /// Names the last witness's server.
    run_id: Option<String>,
    /// Resolvers may give the old server for a while, so from then on each connection is checked.
    has_failed_over: bool,
}

impl State {
    /// After a restart, connections to the new server must not be closed with those to the old.
    fn note_closed_witness(&mut self) {
        if self.witness.take_if(|witness| witness.is_closed()).is_some() {
            self.earlier.push_back(std::mem::take(&mut self.current));
        }
        if self.earlier.len() > MAX_EARLIER_GENERATIONS {
            self.earlier.pop_front().inspect(CancellationToken::cancel);
        }
    }

    fn close_all(&mut self) {
        self.close_earlier();
        std::mem::take(&mut self.current).cancel();
    }

    fn close_earlier(&mut self) {
        self.earlier.drain(..).for_each(|generation| generation.cancel());
    }
}

impl SingleAddress {
    pub fn new(address: Address, connector: Arc<Connector>, own_login: Login) -> Self {
        Self { address, connector, own_login, state: Mutex::default() }
    }

    pub async fn connect(&self, login: &Login) -> Result<Connection, RedisError> {
        let (moved, has_failed_over) = {
            let mut state = self.state.lock();
            state.note_closed_witness();
            (state.current.clone(), state.has_failed_over)
        };
        let mut stream = self.connector.open(&self.address, login).await?;
        if has_failed_over {
            let hello = exchange(&mut stream, vec![resp::command(&["HELLO"])], u64::MAX);
            match self.in_time(hello).await {
                Ok(hello) if is_replica(&hello) => {
                    let cause = format!("{} leads to a replica", self.address);
                    return Err(RedisError::unavailable(cause));
                }
                // A connection that has yet to log in is not told.
                Ok(_) | Err(RedisError::Refused(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Connection { stream, moved })
    }

    /// Closes the connections to a server that has been replaced. One task calls this regularly.
    pub async fn follow(&self) -> Result<(), RedisError> {
        let witness = {
            let mut state = self.state.lock();
            state.note_closed_witness();
            state.witness.clone()
        };
        let Some(witness) = witness else { return self.replace_lost_witness().await };
        let is_demoted = self.leads_to_replica(&witness).await;
        if matches!(is_demoted, Err(RedisError::Unavailable(_))) {
            let mut state = self.state.lock();
            state.note_closed_witness();
            state.witness_fell_silent = state.witness.take().is_some();
        }
        if !is_demoted? {
            return Ok(());
        }
        // The server is asked again, since it may itself have been promoted meanwhile.
        let (successor, run_id) = self.open_witness().await?;
        if self.leads_to_replica(&successor).await? || !self.leads_to_replica(&witness).await? {
            return Ok(());
        }
        tracing::warn!(address = %self.address, "Redis has a new primary");
        let mut state = self.state.lock();
        state.close_all();
        (state.witness, state.run_id) = (Some(successor), run_id);
        state.has_failed_over = true;
        Ok(())
    }

    async fn replace_lost_witness(&self) -> Result<(), RedisError> {
        let (witness, run_id) = self.open_witness().await?;
        let mut state = self.state.lock();
        if state.run_id.as_ref().zip(run_id.as_ref()).is_some_and(|(old, new)| old != new) {
            state.close_earlier();
            if state.witness_fell_silent {
                state.close_all();
            }
        }
        state.witness_fell_silent = false;
        state.run_id = run_id.or(state.run_id.take());
        state.witness = Some(witness);
        Ok(())
    }

    /// Also returns the server's run ID, where the proxy's user may read it.
    async fn open_witness(&self) -> Result<(Arc<Link>, Option<String>), RedisError> {
        let stream = self.connector.open(&self.address, &self.own_login).await?;
        // Silence is timed here and not by the link, to tell it from a closed connection.
        let witness = Link::spawn(Connection::fixed(stream), NO_TIMEOUT, None);
        let info = match self.in_time(witness.call(&["INFO", "server"])).await {
            Err(RedisError::Refused(_)) => Frame::Nil,
            info => info?,
        };
        let mut lines = info.text().unwrap_or_default().lines();
        let run_id = lines.find_map(|line| line.strip_prefix("run_id:")).map(str::to_owned);
        Ok((Arc::new(witness), run_id))
    }

    /// HELLO is open to every user, unlike ROLE and INFO.
    async fn leads_to_replica(&self, link: &Link) -> Result<bool, RedisError> {
        self.in_time(link.call(&["HELLO"])).await.map(|hello| is_replica(&hello))
    }

    async fn in_time(
        &self,
        reply: impl Future<Output = Result<Frame, RedisError>>,
    ) -> Result<Frame, RedisError> {
        let limit = self.connector.timeout;
        let silent = |_| RedisError::unavailable(format!("no answer in {limit:?}"));
        tokio::time::timeout(limit, reply).await.map_err(silent)?
    }
}

fn is_replica(hello: &Frame) -> bool {
    hello.field("role").and_then(Frame::text) == Some("replica")
}
