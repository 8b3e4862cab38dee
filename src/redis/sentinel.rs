//! Finds the primary by asking Sentinels.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::connection::{Connection, Connector};
use super::error::RedisError;
use super::link::Link;
use super::login::Login;
use crate::config::Address;

pub struct Sentinels {
    addresses: Vec<Address>,
    /// What they call the primary.
    name: String,
    connector: Arc<Connector>,
    own_login: Login,
    /// With the token that closes the connections to it.
    primary: Mutex<Option<(Address, CancellationToken)>>,
    /// The newest configuration epoch that a Sentinel has reported.
    epoch: Mutex<i64>,
}

impl Sentinels {
    pub fn new(
        addresses: &[Address],
        name: &str,
        connector: Arc<Connector>,
        own_login: Login,
    ) -> Self {
        let (primary, epoch) = Default::default();
        Self {
            addresses: addresses.to_vec(),
            name: name.into(),
            connector,
            own_login,
            primary,
            epoch,
        }
    }

    pub async fn connect(&self, login: &Login) -> Result<Connection, RedisError> {
        let known = self.primary.lock().clone();
        let (address, moved) = match known {
            Some(primary) => primary,
            None => self.locate().await?,
        };
        Ok(Connection { stream: self.connector.open(&address, login).await?, moved })
    }

    /// Finds the primary. If it has changed, the connections to the old one close.
    pub async fn locate(&self) -> Result<(Address, CancellationToken), RedisError> {
        let address = self.ask_all().await?;
        let mut primary = self.primary.lock();
        if let Some((_, moved)) = primary.take_if(|(known, _)| *known != address) {
            tracing::warn!(%address, "Redis has a new primary");
            moved.cancel();
        }
        Ok(primary.get_or_insert_with(|| (address, CancellationToken::new())).clone())
    }

    /// Sentinels learn of a failover one by one, so the newest configuration among them wins.
    async fn ask_all(&self) -> Result<Address, RedisError> {
        let ask = async |sentinel| {
            let anonymous = Login::default();
            let mut answer = self.ask(sentinel, &anonymous).await;
            if answer.as_ref().is_err_and(RedisError::is_denial) {
                let login = Login { database: 0, ..self.own_login.clone() };
                answer = self.ask(sentinel, &login).await;
            }
            answer
        };
        let answers = futures_util::future::join_all(self.addresses.iter().map(ask)).await;
        let all_answered = answers.iter().all(Result::is_ok);
        let newest = answers.into_iter().max_by_key(|answer| answer.as_ref().ok().map(|a| a.0));
        let (epoch, address) =
            newest.unwrap_or_else(|| Err(RedisError::unavailable("no sentinels")))?;
        // Epochs go back for good only when all the sentinels have been set up anew.
        let mut known = self.epoch.lock();
        if epoch < *known && !all_answered {
            return Err(RedisError::unavailable(
                "the sentinels that answer have missed a failover",
            ));
        }
        *known = epoch;
        Ok(address)
    }

    async fn ask(&self, sentinel: &Address, login: &Login) -> Result<(i64, Address), RedisError> {
        let stream = self.connector.open(sentinel, login).await?;
        let link = Link::spawn(Connection::fixed(stream), self.connector.timeout, None);
        let name = &self.name;
        let about = link.call(&["SENTINEL", "MASTER", name]).await?;
        let place = link.call(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name]).await?;
        let parse = || {
            let [host, port] = place.items() else { return None };
            let address = Address::tcp(host.text()?, port.integer()?.try_into().ok()?);
            Some((about.field("config-epoch")?.integer()?, address))
        };
        parse().ok_or_else(|| RedisError::unavailable(format!("{sentinel} does not know '{name}'")))
    }
}
