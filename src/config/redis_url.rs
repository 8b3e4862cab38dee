//! Where Redis is: one server, a Sentinel group or a Cluster.

use std::fmt;
use std::str::FromStr;

use super::address::Address;
use super::url::Url;

#[derive(Clone, PartialEq, Eq)]
pub struct RedisUrl {
    pub topology: Topology,
    pub tls: bool,
    pub username: Option<String>,
    pub password: Option<String>,
    pub database: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topology {
    Single(Address),
    Sentinel { sentinels: Vec<Address>, name: String },
    Cluster(Vec<Address>),
}

impl FromStr for RedisUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = Url::parse(text, "redis://127.0.0.1:6379")?;
        let (topology, mut database) = topology_and_database(&url)?;
        let (mut username, mut password) = (url.username.clone(), url.password.clone());
        for (name, value) in &url.query {
            match name.as_str() {
                "db" => database = value,
                "user" | "username" => username = Some(value.clone()),
                "pass" | "password" => password = Some(value.clone()),
                _ => return Err("has an unknown parameter; use only db, user and password".into()),
            }
        }
        let database = if database.is_empty() { Ok(0) } else { database.parse() }
            .map_err(|_| "the database is not a number; end the URL with /0, or leave it out")?;
        if database != 0 && matches!(topology, Topology::Cluster(_)) {
            return Err("a Redis Cluster has only database 0; remove the number".into());
        }
        Ok(Self { topology, tls: url.scheme.starts_with("rediss"), username, password, database })
    }
}

fn topology_and_database(url: &Url) -> Result<(Topology, &str), String> {
    match url.scheme.as_str() {
        "redis" | "rediss" => match addresses(url, 6379)?.as_slice() {
            [address] => Ok((Topology::Single(address.clone()), &url.path)),
            _ => Err("has several hosts; use redis+sentinel:// or redis+cluster://".into()),
        },
        "redis+cluster" | "rediss+cluster" => {
            Ok((Topology::Cluster(addresses(url, 6379)?), &url.path))
        }
        "redis+sentinel" | "rediss+sentinel" => {
            let (name, database) = url.path.split_once('/').unwrap_or((&url.path, ""));
            if name.is_empty() {
                return Err("names no master; write redis+sentinel://HOST:PORT/NAME".into());
            }
            let sentinels = addresses(url, 26379)?;
            Ok((Topology::Sentinel { sentinels, name: name.to_owned() }, database))
        }
        "unix" | "redis+unix" => {
            if !url.hosts.is_empty() || url.path.is_empty() {
                return Err("needs an absolute path; write unix:///run/redis.sock".into());
            }
            Ok((Topology::Single(Address::Unix(format!("/{}", url.path).into())), ""))
        }
        _ => Err("has an unknown scheme; use redis://, rediss://, unix://, redis+sentinel:// \
                  or redis+cluster://"
            .into()),
    }
}

fn addresses(url: &Url, default_port: u16) -> Result<Vec<Address>, String> {
    if url.hosts.is_empty() || url.hosts.iter().any(|(host, _)| host.is_empty()) {
        return Err("has no host; write it like \"redis://127.0.0.1:6379\"".into());
    }
    Ok(url
        .hosts
        .iter()
        .map(|(host, port)| Address::tcp(host, port.unwrap_or(default_port)))
        .collect())
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisUrl")
            .field("topology", &self.topology)
            .field("tls", &self.tls)
            .field("username", &self.username)
            .field("database", &self.database)
            .finish_non_exhaustive()
    }
}
