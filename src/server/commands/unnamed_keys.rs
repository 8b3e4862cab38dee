//! Commands that reach keys without naming them, and so would bypass a map.

use crate::mapping::schema::{Route, Schema};
use crate::redis::commands::{CommandInfo, Role, sort_patterns};
use crate::redis::{Endpoint, Link, Login, RedisError};
use crate::resp::{Args, Frame, parse_integer};
use crate::server::routing::Policy;

/// Bounds the work for one of SORT's patterns. A longer one is checked by its start alone.
const LONGEST_PATTERN: usize = 1024;

/// The error for a SORT or a SWAPDB that must not run.
pub async fn refusal(
    endpoint: &Endpoint,
    policy: &Policy,
    info: &CommandInfo,
    args: Args<'_>,
) -> Option<String> {
    if info.role == Role::Sort {
        return sort_refusal(policy, args);
    }
    let incoming = incoming_database(policy.keys.mapped_database, args)?;
    if policy.keys.schema.routes.is_empty() {
        return None;
    }
    if let Err(denial) = policy.authorise(info, args) {
        return Some(denial);
    }
    match map_with_keys_in(endpoint, policy, incoming).await {
        Ok(route) => route.map(|route| {
            format!(
                "ERR SWAPDB would bring in keys that match the map '{}', and they would be deleted \
                 as stale copies. Rename or delete them in database {incoming} first",
                route.config.key
            )
        }),
        // Redis words the error for a database that it does not have.
        Err(error) if error.has_code(&["ERR DB index", "ERR SELECT"]) => None,
        Err(error) => {
            Some(format!("ERR cannot check the keys that SWAPDB would bring in: {error}"))
        }
    }
}

/// Redis would sort by whichever rows happen to be cached, and give nil for the others.
fn sort_refusal(policy: &Policy, args: Args) -> Option<String> {
    let mut patterns = sort_patterns(args).filter(|_| policy.keys.maps_apply);
    let route = patterns.find_map(|pattern| row_map_in_reach(&policy.keys.schema, pattern))?;
    Some(format!(
        "ERR SORT's BY or GET could reach keys of the map '{}', and would see only the rows that \
         are cached. Read those keys with MGET or HMGET instead",
        route.config.key
    ))
}

/// Redis puts each element in place of the first `*`, and takes `->name` after it as a hash's field.
fn row_map_in_reach<'a>(schema: &'a Schema, pattern: &[u8]) -> Option<&'a Route> {
    let star = memchr::memchr(b'*', pattern)?;
    let (start, end) = (&pattern[..star], &pattern[star + 1..]);
    let arrow = memchr::memmem::find(end, b"->").filter(|at| at + 2 < end.len());
    let end = &end[..arrow.unwrap_or(end.len())];
    let holds_rows = |route: &Route| route.config.mode.loads_rows();
    let leads_to_row = |element: &[u8]| {
        schema.route(&[start, element, end].concat()).is_some_and(|(route, _)| holds_rows(route))
    };
    schema.routes.iter().filter(|route| holds_rows(route)).find(|route| {
        let prefix = route.pattern.prefix().as_bytes();
        // The elements to try are the pieces of a key that the map takes.
        let example = route.pattern.example();
        let firsts = if prefix.starts_with(start) {
            start.len()..=start.len()
        } else if start.starts_with(prefix) {
            prefix.len()..=example.len()
        } else {
            return false;
        };
        let mut pieces =
            firsts.flat_map(|first| (first..=example.len()).map(move |end| first..end));
        pattern.len() > LONGEST_PATTERN || pieces.any(|piece| leads_to_row(&example[piece]))
    })
}

/// The database that a SWAPDB puts in the mapped one's place.
fn incoming_database(mapped: u32, args: Args) -> Option<u32> {
    let number = |at| u32::try_from(parse_integer(args.get(at)?)?).ok();
    match [number(1)?, number(2)?] {
        [one, other] | [other, one] if one == mapped && other != mapped => Some(other),
        _ => None,
    }
}

/// A map that matches some key of the application's in another database.
async fn map_with_keys_in<'a>(
    endpoint: &Endpoint,
    policy: &'a Policy,
    database: u32,
) -> Result<Option<&'a Route>, RedisError> {
    let login = Login { database, ..endpoint.own_login.clone() };
    let link = Link::spawn(endpoint.connect(&login).await?, endpoint.timeout, None);
    // A database that was swapped out earlier still has the proxy's copies, which all expire.
    let has_copies = link.call(&["EXISTS", &policy.keys.names.owned]).await?.integer() == Some(1);
    let mut cursor = String::from("0");
    loop {
        let page = link.call(&["SCAN", &cursor, "COUNT", "1000"]).await?;
        let [next, keys] = page.items() else {
            return Err(RedisError::unavailable("an odd reply to SCAN"));
        };
        let mut checking = Vec::new();
        for key in keys.items().iter().filter_map(Frame::bytes) {
            if let Some((route, _)) = policy.keys.schema.route(key) {
                let link = &link;
                checking.push(async move {
                    let life = link.call(&[b"PTTL", &key[..]]).await?.integer();
                    Ok((!has_copies || life == Some(-1)).then_some(route))
                });
            }
        }
        let foreign: Result<Vec<_>, RedisError> =
            futures_util::future::try_join_all(checking).await;
        if let Some(route) = foreign?.into_iter().flatten().next() {
            return Ok(Some(route));
        }
        match next.text() {
            Some("0") | None => return Ok(None),
            Some(next) => cursor = next.to_owned(),
        }
    }
}
