//! Replies about a whole database, which the proxy must see before the client does: to take its
//! internal keys and channel out of them, or to learn that its keys have gone.

use bytes::Bytes;

use crate::engine::{Engine, flushes};
use crate::failure::Failure;
use crate::redis::Login;
use crate::redis::commands::Role;
use crate::resp::{Frame, Writer};
use crate::server::connection::InternalKeyFilter;
use crate::store::key_count::{KeyCount, count_keys};

/// Whether the replies to such commands must go through `reply`.
pub fn applies(engine: &Engine, login: &Login, role: Role) -> bool {
    let has_internal_keys = || {
        !engine.backends.config.get().maps.is_empty()
            || engine.backends.ownership.others().is_some()
    };
    match role {
        Role::PubSubChannels | Role::PubSubNumSub => true,
        Role::Flush | Role::SwapDb => has_internal_keys(),
        _ => {
            role.surveys_database()
                && login.database == engine.backends.endpoint.own_login.database
                && has_internal_keys()
        }
    }
}

/// Returns the reply as the client may see it.
pub async fn reply(
    engine: &Engine,
    login: &Login,
    role: Role,
    reply: &[u8],
    in_exec: bool,
) -> Vec<u8> {
    if !applies(engine, login, role) || reply[0] == b'-' {
        return reply.to_vec();
    }
    let filter = InternalKeyFilter::new(engine.backends.names.clone());
    let mut out = Vec::new();
    match role {
        Role::Keys | Role::PubSubChannels => filter.filter_array(reply, &mut out),
        Role::Scan => filter.filter_scan_page(reply, &mut out),
        Role::PubSubNumSub => filter.filter_subscriber_counts(reply, &mut out),
        Role::DbSize if let Ok(keys) = key_count(engine).await => {
            // Inside a MULTI, later commands have changed the count since.
            let size = Frame::parse(&Bytes::copy_from_slice(reply)).ok();
            let size = size.and_then(|size| size.integer()).filter(|_| in_exec);
            let count = size.map_or(keys.others, |size| (size - keys.own).max(0));
            Writer::new(&mut out, login.protocol).integer(count);
        }
        Role::RandomKey if filter.is_internal(reply) => {
            let mut writer = Writer::new(&mut out, login.protocol);
            match key_count(engine).await.map(|keys| keys.random) {
                Ok(Some(key)) => writer.bulk(&key),
                Ok(None) => writer.nil(),
                Err(failure) => writer.error(&failure.line()),
            }
        }
        Role::Flush => {
            flushes::database_replaced(&engine.backends).await;
            out.extend_from_slice(reply);
        }
        Role::SwapDb => {
            flushes::database_swapped(&engine.backends).await;
            out.extend_from_slice(reply);
        }
        _ => out.extend_from_slice(reply),
    }
    out
}

async fn key_count(engine: &Engine) -> Result<KeyCount, Failure> {
    Ok(count_keys(&engine.backends.trust.links()?.shards).await?)
}
