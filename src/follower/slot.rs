//! Opens the WAL stream on a temporary slot, which vanishes with its connection.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use pgwire_replication::ReplicationConfig;
use tokio::time::timeout;

use super::stream::{Connection, Stream};
use crate::config::PostgresConfig;
use crate::postgres::TEXT_FORM;
use crate::postgres::connect::{open_replication, replication_configs};
use crate::store::new_token;

const SLOT_PREFIX: &str = "throughline_";
/// The client bounds its buffer only by count, and rows can be large. `Stream` does the buffering.
const BUFFERED_EVENTS: usize = 4;
/// A successor replays whatever came after the last report.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// Every membership that exists, spelled as in `catalog.sql`.
const MEMBERSHIPS: &str = "SELECT concat(p.oid, '/', p.xmin, '/', r.oid) FROM pg_publication p, \
    LATERAL (SELECT oid FROM pg_publication_rel WHERE prpubid = p.oid UNION ALL SELECT NULL) r";

/// A replication connection to the primary that has no slot yet.
pub struct ReplicationConnection {
    connection: Connection,
    slot: String,
}

impl ReplicationConnection {
    pub async fn connect(config: &PostgresConfig) -> anyhow::Result<Self> {
        let url = config.replication_url.as_ref().unwrap_or(&config.url);
        let mut failure = anyhow!("the URL names no host");
        for host in replication_configs(url)? {
            match timeout(config.timeout, Self::connect_to(host, &config.publication)).await {
                Ok(Ok(opening)) => return Ok(opening),
                Ok(Err(error)) => failure = error,
                Err(_) => failure = anyhow!("no answer within postgres.timeout"),
            }
        }
        Err(failure.context("cannot open a replication connection"))
    }

    async fn connect_to(mut config: ReplicationConfig, publication: &str) -> anyhow::Result<Self> {
        let slot = format!("{SLOT_PREFIX}{}", new_token());
        config.slot.clone_from(&slot);
        config.publication = publication.into();
        let settings =
            TEXT_FORM.iter().chain(&[("client_encoding", "UTF8"), ("statement_timeout", "0")]);
        // A space would end the option.
        let option =
            |(name, value): &(&str, &str)| format!(" -c {name}={}", value.replace(' ', ""));
        let options: String = settings.map(option).collect();
        let options = config.options.take().unwrap_or_default() + &options;

        let config = config
            .with_options(options)
            .with_buffer_size(BUFFERED_EVENTS)
            .with_status_interval(REPORT_INTERVAL);
        let (client, is_standby) = open_replication(config).await?;
        let connection = Connection(client);
        ensure!(!is_standby, "the server is a standby");
        Ok(Self { connection, slot })
    }

    /// Waits for the transactions now running to end, however long that takes.
    pub async fn create_slot(mut self, deposed: Option<&str>) -> anyhow::Result<Stream> {
        // A frozen follower's slot would hold back WAL until Postgres gave up on it.
        if let Some(deposed) = deposed.filter(|slot| is_slot_name(slot)) {
            let sql = format!(
                "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots \
                 WHERE slot_name = '{deposed}' AND temporary"
            );
            let _ = self.connection.0.simple_query(&sql).await;
        }
        let memberships = self.connection.0.simple_query(MEMBERSHIPS).await?;
        let cells = memberships.into_iter().flatten().flatten();
        let memberships = cells.map(|cell| String::from_utf8_lossy(&cell).into_owned()).collect();
        let slot = &self.slot;
        let sql =
            format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT");
        self.start(&sql, memberships).await
    }

    /// Goes on from the last position that the slot's follower has applied.
    pub async fn copy_slot(self, source: &str) -> anyhow::Result<Stream> {
        ensure!(is_slot_name(source), "the trust record names an odd slot");
        let sql =
            format!("SELECT pg_copy_logical_replication_slot('{source}', '{}', true)", self.slot);
        self.start(&sql, HashSet::new()).await
    }

    async fn start(
        mut self,
        make_slot: &str,
        older_memberships: HashSet<String>,
    ) -> anyhow::Result<Stream> {
        let Connection(client) = &mut self.connection;
        client.simple_query(make_slot).await.context("cannot make a replication slot")?;
        client.start().await?;
        client.wait_started().await?;
        Ok(Stream::new(self.connection, self.slot, older_memberships))
    }
}

/// A replication connection takes no parameters, so a name from Redis is checked instead.
fn is_slot_name(name: &str) -> bool {
    name.strip_prefix(SLOT_PREFIX)
        .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
