//! Postgres URLs as libpq reads them, including the TLS parameters that tokio-postgres lacks.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub use pgwire_replication::SslMode;

use super::url::Url;
use super::values::one_of;

const EXAMPLE: &str = "postgres://app@127.0.0.1/shop";

#[derive(Clone, Debug, PartialEq)]
pub struct PostgresUrl {
    /// Everything but TLS. It always has a user, a database and hosts. `Debug` hides the password.
    pub parameters: tokio_postgres::Config,
    pub ssl_mode: SslMode,
    /// `None` stands for the system's authorities.
    pub root_cert: Option<PathBuf>,
    /// The paths of the certificate and of its key.
    pub client_cert: Option<(PathBuf, PathBuf)>,
}

type Parameters = BTreeMap<String, String>;

impl FromStr for PostgresUrl {
    type Err = String;

    /// Of several hosts, the primary is meant unless the URL says otherwise.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut parameters = parameters(text)?;
        if parameters.get("host").is_some_and(|hosts| hosts.contains(',')) {
            parameters.entry("target_session_attrs".into()).or_insert("read-write".into());
        }
        Self::from_parameters(parameters)
    }
}

impl PostgresUrl {
    pub(super) fn of_standby(text: &str) -> Result<Self, String> {
        Self::from_parameters(parameters(text)?)
    }

    fn from_parameters(mut parameters: Parameters) -> Result<Self, String> {
        let root_cert = parameters.remove("sslrootcert");
        let ssl_mode = ssl_mode(parameters.remove("sslmode").as_deref(), root_cert.as_deref())?;
        let client_cert = match (parameters.remove("sslcert"), parameters.remove("sslkey")) {
            (Some(cert), Some(key)) => Some((cert.into(), key.into())),
            (None, None) => None,
            _ => return Err("has only one of sslcert and sslkey; give both".into()),
        };
        let quoted = parameters.iter().map(|(name, value)| {
            format!("{name}='{}' ", value.replace('\\', "\\\\").replace('\'', "\\'"))
        });
        let parameters: tokio_postgres::Config =
            quoted.collect::<String>().parse().map_err(|error: tokio_postgres::Error| {
                let cause = error.source().unwrap_or(&error);
                format!("{cause}; correct or remove that parameter of the URL")
            })?;
        let ports = parameters.get_ports().len();
        if ports > 1 && ports != parameters.get_hosts().len() {
            return Err("has unequal numbers of hosts and ports; write each as HOST:PORT".into());
        }
        let root_cert = root_cert.filter(|path| path != "system").map(PathBuf::from);
        Ok(Self { parameters, ssl_mode, root_cert, client_cert })
    }
}

/// Flattens the URL into libpq's keywords. The query overrides the rest, and defaults fill gaps.
fn parameters(text: &str) -> Result<Parameters, String> {
    let url = Url::parse(text, EXAMPLE)?;
    if !matches!(url.scheme.as_str(), "postgres" | "postgresql") {
        return Err(format!("has an unknown scheme; write it like {EXAMPLE:?}"));
    }
    if url.query.iter().any(|(name, _)| !name.bytes().all(|b| b.is_ascii_alphabetic() || b == b'_'))
    {
        return Err("has a malformed parameter; in a password, write ? as %3F".into());
    }
    let (hosts, ports): (Vec<_>, Vec<_>) =
        url.hosts.into_iter().map(|(host, port)| (host, port.unwrap_or(5432).to_string())).unzip();
    let parts = [
        ("host", hosts.join(",")),
        ("port", ports.join(",")),
        ("user", url.username.unwrap_or_default()),
        ("password", url.password.unwrap_or_default()),
        ("dbname", url.path),
    ];
    let parts = parts.into_iter().map(|(name, value)| (name.to_owned(), value));
    let mut parameters: Parameters =
        parts.chain(url.query).filter(|(_, value)| !value.is_empty()).collect();

    let user = parameters.get("user").cloned().or_else(|| whoami::username().ok());
    let user = user.ok_or_else(|| format!("has no user; write it like {EXAMPLE:?}"))?;
    parameters.entry("dbname".into()).or_insert(user.clone());
    parameters.insert("user".into(), user);
    parameters.entry("host".into()).or_insert_with(default_socket_directory);
    Ok(parameters)
}

/// Linux distributions move the socket away from where Postgres itself, and Homebrew, put it.
fn default_socket_directory() -> String {
    Some("/var/run/postgresql").filter(|path| Path::new(path).is_dir()).unwrap_or("/tmp").into()
}

fn ssl_mode(name: Option<&str>, root_cert: Option<&str>) -> Result<SslMode, String> {
    let modes = [
        ("disable", SslMode::Disable),
        ("allow", SslMode::Prefer),
        ("prefer", SslMode::Prefer),
        ("require", SslMode::Require),
        ("verify-ca", SslMode::VerifyCa),
        ("verify-full", SslMode::VerifyFull),
    ];
    let mode = name.map(|name| one_of(name, &modes)).transpose();
    match (mode.map_err(|problem| format!("sslmode {problem}"))?, root_cert) {
        (None | Some(SslMode::VerifyFull), Some("system")) => Ok(SslMode::VerifyFull),
        // Anyone can get some certificate from a public authority, so the name must be checked.
        (_, Some("system")) | (Some(SslMode::VerifyCa), None) => {
            Err("the system's authorities need sslmode=verify-full; use that, or sslrootcert=FILE"
                .into())
        }
        (Some(SslMode::Require), Some(_)) => Ok(SslMode::VerifyCa),
        (mode, _) => Ok(mode.unwrap_or(SslMode::Prefer)),
    }
}
