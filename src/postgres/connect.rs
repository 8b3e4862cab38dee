//! Turns one URL into the settings of both Postgres clients, so that they reach it alike.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pgwire_replication::{PgWireError, ReplicationClient, ReplicationConfig, TlsConfig};
use tokio_postgres::Socket;
use tokio_postgres::config::{Host, SslMode as Negotiation};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::config::{ConfigError, PostgresUrl, SslMode};
use crate::net::tls::{self, Verify};

pub const APPLICATION_NAME: &str = "throughline";

/// For each host. Shorter than the default `postgres.timeout`, so that a request gets past a dead one.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub fn client_config(
    url: &PostgresUrl,
) -> Result<(tokio_postgres::Config, MakeRustlsConnect), ConfigError> {
    let mut config = url.parameters.clone();
    if config.get_application_name().is_none() {
        config.application_name(APPLICATION_NAME);
    }
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(CONNECT_TIMEOUT);
    }
    if config.get_keepalives_idle() == tokio_postgres::Config::new().get_keepalives_idle() {
        config.keepalives_idle(KEEPALIVE_IDLE);
    }
    if config.get_keepalives_interval().is_none() {
        config.keepalives_interval(KEEPALIVE_INTERVAL);
    }
    // As in libpq, `sslmode` does not apply to Unix sockets.
    let only_sockets = config.get_hosts().iter().all(|host| matches!(host, Host::Unix(_)));
    config.ssl_mode(match url.ssl_mode {
        _ if only_sockets => Negotiation::Disable,
        SslMode::Disable => Negotiation::Disable,
        SslMode::Prefer => Negotiation::Prefer,
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => Negotiation::Require,
    });
    Ok((config, MakeRustlsConnect::new(tls_config(url)?)))
}

/// Makes each connection with the certificates that were read last.
#[derive(Clone)]
pub struct ReloadableTls {
    url: Arc<PostgresUrl>,
    current: Arc<Mutex<MakeRustlsConnect>>,
}

impl ReloadableTls {
    pub fn new(url: &PostgresUrl, current: MakeRustlsConnect) -> Self {
        Self { url: Arc::new(url.clone()), current: Arc::new(Mutex::new(current)) }
    }

    pub fn reload(&self) -> Result<(), ConfigError> {
        *self.current.lock() = MakeRustlsConnect::new(tls_config(&self.url)?);
        Ok(())
    }
}

impl MakeTlsConnect<Socket> for ReloadableTls {
    type Stream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;
    type TlsConnect = <MakeRustlsConnect as MakeTlsConnect<Socket>>::TlsConnect;
    type Error = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Error;

    fn make_tls_connect(&mut self, host: &str) -> Result<Self::TlsConnect, Self::Error> {
        MakeTlsConnect::<Socket>::make_tls_connect(&mut *self.current.lock(), host)
    }
}

fn tls_config(url: &PostgresUrl) -> Result<rustls::ClientConfig, ConfigError> {
    let verify = match url.ssl_mode {
        SslMode::Disable | SslMode::Prefer | SslMode::Require => Verify::Nothing,
        SslMode::VerifyCa => Verify::Chain(url.root_cert.as_deref()),
        SslMode::VerifyFull => Verify::ChainAndName(url.root_cert.as_deref()),
    };
    let identity = url.client_cert.as_ref().map(|(cert, key)| (cert.as_path(), key.as_path()));
    let mut config = tls::client_config(verify, identity)?;
    // Required for `sslnegotiation=direct`; older servers ignore it.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(config)
}

/// One for each host, in the URL's order. The caller sets the slot and the publication.
pub fn replication_configs(url: &PostgresUrl) -> Result<Vec<ReplicationConfig>, ConfigError> {
    // The replication client reads the files only as it connects; a bad one should fail now.
    tls_config(url)?;
    let parameters = &url.parameters;
    let ports = parameters.get_ports();
    let for_host = |(index, host): (usize, &Host)| {
        let (host, tls) = match host {
            Host::Tcp(name) => (name.clone(), replication_tls(url, name)),
            Host::Unix(directory) => (directory.display().to_string(), TlsConfig::disabled()),
        };
        let mut config = ReplicationConfig::new(
            host,
            parameters.get_user().unwrap_or_default(),
            String::from_utf8_lossy(parameters.get_password().unwrap_or_default()),
            parameters.get_dbname().unwrap_or_default(),
            "",
            "",
        );
        config.options = parameters.get_options().map(str::to_owned);
        config
            .with_port(ports.get(index).or(ports.first()).copied().unwrap_or(5432))
            .with_tls(tls)
            .with_application_name(APPLICATION_NAME)
    };
    Ok(parameters.get_hosts().iter().enumerate().map(for_host).collect())
}

/// Opens a replication connection that does not stream yet, and returns whether its server is a standby.
pub async fn open_replication(
    mut config: ReplicationConfig,
) -> Result<(ReplicationClient, bool), PgWireError> {
    let open = async |config| {
        let mut client = ReplicationClient::connect_gated(config).await?;
        let is_standby =
            !client.simple_query("SELECT 1 WHERE pg_is_in_recovery()").await?.is_empty();
        Ok::<_, PgWireError>((client, is_standby))
    };
    match open(config.clone()).await {
        // pgwire-replication 0.5 checks the name even in this mode, where any name should do. So
        // ask for one that the certificate has; its chain is verified again.
        Err(error) if config.tls.mode == SslMode::VerifyCa => {
            config.tls.sni_hostname = Some(presented_name(&error.to_string()).ok_or(error)?);
            open(config).await
        }
        opened => opened,
    }
}

/// Finds a name in rustls's `only valid for DnsName("a") or IpAddress(10.0.0.1)`.
fn presented_name(error: &str) -> Option<String> {
    let name = error.split_once("only valid for ")?.1.split(['(', ')']).nth(1)?;
    Some(name.trim_matches('"').replace('*', "any"))
}

fn replication_tls(url: &PostgresUrl, host: &str) -> TlsConfig {
    let (client_cert_pem_path, client_key_pem_path) = url.client_cert.clone().unzip();
    let verifies = url.ssl_mode.verifies_certificate();
    TlsConfig {
        mode: url.ssl_mode,
        // Left alone, this client trusts a built-in list instead of the system's.
        ca_pem_path: verifies
            .then(|| url.root_cert.clone().or_else(|| openssl_probe::probe().cert_file))
            .flatten(),
        // Without this it refuses to verify an IP address.
        sni_hostname: Some(host.to_owned()),
        client_cert_pem_path,
        client_key_pem_path,
    }
}
