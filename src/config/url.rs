//! URLs with several hosts, which Redis and Postgres both use and the `url` crate refuses.
//!
//! No error quotes the URL, since a malformed one can have its password anywhere.

use percent_encoding::percent_decode_str;

pub struct Url {
    pub scheme: String,
    pub username: Option<String>,
    pub password: Option<String>,
    /// IPv6 addresses come without their brackets.
    pub hosts: Vec<(String, Option<u16>)>,
    /// Without the leading slash.
    pub path: String,
    pub query: Vec<(String, String)>,
}

impl Url {
    pub fn parse(text: &str, example: &str) -> Result<Self, String> {
        let (scheme, rest) = text
            .trim()
            .split_once("://")
            .ok_or_else(|| format!("is not a URL; write it like {example:?}"))?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (username, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let unless_empty = |text| decode(text).map(|text| Some(text).filter(|t| !t.is_empty()));
        let parameter = |pair: &str| {
            let (name, value) = pair.split_once('=').ok_or_else(|| malformed("a parameter"))?;
            Ok::<_, String>((decode(name)?, decode(value)?))
        };
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            username: unless_empty(username)?,
            password: unless_empty(password)?,
            hosts: hosts.split_terminator(',').map(host_and_port).collect::<Result<_, _>>()?,
            path: decode(path)?,
            query: query.split_terminator('&').map(parameter).collect::<Result<_, _>>()?,
        })
    }
}

pub fn host_and_port(text: &str) -> Result<(String, Option<u16>), String> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => rest.split_once(']').ok_or_else(|| malformed("an IPv6 address"))?,
        None => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    if port.is_empty() {
        return Ok((decode(host)?, None));
    }
    let port = port.strip_prefix(':').and_then(|port| port.parse().ok());
    Ok((decode(host)?, Some(port.ok_or_else(|| malformed("a port"))?)))
}

fn decode(text: &str) -> Result<String, String> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.map(Into::into).map_err(|_| malformed("a %-escape"))
}

fn malformed(part: &str) -> String {
    format!("{part} in the URL is malformed; in a password, write / ? % as %2F %3F %25")
}
