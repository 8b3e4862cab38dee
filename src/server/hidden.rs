//! Keeps the proxy's own keys and channel out of what clients see.

use std::sync::Arc;

use bytes::Bytes;

use super::client::Client;
use crate::engine::{Engine, flushes};
use crate::failure::Failure;
use crate::redis::commands::Role;
use crate::resp::{Frame, Protocol, Writer, elements};
use crate::store::key_count::{KeyCount, count_keys};
use crate::store::scripts::Names;

pub struct Veil {
    names: Arc<Names>,
    /// Whether MONITOR is showing the inside of one of the proxy's scripts.
    in_own_script: bool,
}

impl Veil {
    pub fn new(names: Arc<Names>) -> Self {
        Self { names, in_own_script: false }
    }

    fn is_own(&self, encoded: &[u8]) -> bool {
        content(encoded).starts_with(self.names.prefix.as_bytes())
    }

    /// Relays a message or an invalidation, less what is the proxy's own.
    pub fn relay_push(&self, frame: &[u8], out: &mut Vec<u8>) {
        let mentions_own = memchr::memmem::find(frame, self.names.prefix.as_bytes()).is_some();
        let parts = mentions_own.then(|| elements(frame)).flatten().unwrap_or_default();
        let [.., channel, payload] = parts[..] else {
            return out.extend_from_slice(frame);
        };
        if let Some(keys) = elements(payload) {
            if !keys.iter().all(|key| self.is_own(key)) {
                out.extend_from_slice(&frame[..frame.len() - payload.len()]);
                self.filter_array(payload, out);
            }
            return;
        }
        let name = content(channel);
        let subject = || name.splitn(2, |&byte| byte == b':').nth(1).unwrap_or_default();
        let hidden = self.is_own(channel)
            || name.starts_with(b"__keyspace@")
                && subject().starts_with(self.names.prefix.as_bytes())
            || name.starts_with(b"__keyevent@") && self.is_own(payload);
        if !hidden {
            out.extend_from_slice(frame);
        }
    }

    pub fn hides_monitor_line(&mut self, line: &[u8]) -> bool {
        let has = |part: &[u8]| memchr::memmem::find(line, part).is_some();
        if !has(b" lua] ") {
            self.in_own_script = has(format!(" \"{}", self.names.prefix).as_bytes());
        }
        self.in_own_script
    }

    fn filter_array(&self, array: &[u8], out: &mut Vec<u8>) {
        let Some(mut items) = elements(array) else {
            return out.extend_from_slice(array);
        };
        items.retain(|item| !self.is_own(item));
        Writer::new(out, Protocol::Resp2).header(array[0], items.len());
        items.iter().for_each(|item| out.extend_from_slice(item));
    }
}

/// The content of an encoded bulk string.
fn content(encoded: &[u8]) -> &[u8] {
    let start = memchr::memchr(b'\n', encoded).map_or(0, |end| end + 1);
    encoded.get(start..encoded.len().saturating_sub(2)).unwrap_or_default()
}

impl Client {
    pub(super) fn veil(&self) -> Option<Veil> {
        Some(Veil::new(self.shared.engine.backends.names.clone()))
    }

    /// Whether `polish` has work to do on the replies to such commands.
    pub(super) fn polishes(&self, role: Role) -> bool {
        use Role::*;
        let of_database =
            matches!(role, Keys | Scan | DbSize | RandomKey) && self.in_mapped_database();
        let engine = &self.shared.engine;
        let has_keys = || {
            !engine.backends.config.get().maps.is_empty()
                || engine.backends.ownership.others().is_some()
        };
        matches!(role, PubSubChannels | PubSubNumSub)
            || (of_database || matches!(role, Flush | SwapDb)) && has_keys()
    }

    pub(super) async fn polish(&self, role: Role, reply: &[u8], in_exec: bool, out: &mut Vec<u8>) {
        let engine = &self.shared.engine;
        let Some(veil) = self.veil().filter(|_| self.polishes(role) && reply[0] != b'-') else {
            return out.extend_from_slice(reply);
        };
        let parts = || elements(reply).unwrap_or_default();
        match role {
            Role::Keys | Role::PubSubChannels => return veil.filter_array(reply, out),
            Role::Scan if let [_, keys] = parts()[..] => {
                out.extend_from_slice(&reply[..reply.len() - keys.len()]);
                return veil.filter_array(keys, out);
            }
            Role::PubSubNumSub => {
                let parts = parts();
                out.extend_from_slice(
                    &reply[..reply.len() - parts.iter().map(|part| part.len()).sum::<usize>()],
                );
                for pair in parts.chunks_exact(2) {
                    out.extend_from_slice(pair[0]);
                    out.extend_from_slice(if veil.is_own(pair[0]) { b":0\r\n" } else { pair[1] });
                }
                return;
            }
            Role::DbSize if let Ok(census) = key_count(engine).await => {
                // Inside a MULTI, later commands have changed the count since.
                let size = Frame::parse(&Bytes::copy_from_slice(reply))
                    .ok()
                    .and_then(|size| size.integer());
                let earlier = size.filter(|_| in_exec).map(|size| (size - census.own).max(0));
                return Writer::new(out, self.login.protocol)
                    .integer(earlier.unwrap_or(census.others));
            }
            Role::RandomKey if veil.is_own(reply) => {
                let mut writer = Writer::new(out, self.login.protocol);
                return match key_count(engine).await.map(|census| census.random) {
                    Ok(Some(key)) => writer.bulk(&key),
                    Ok(None) => writer.nil(),
                    Err(failure) => writer.error(&failure.line()),
                };
            }
            Role::Flush => flushes::database_replaced(&engine.backends).await,
            Role::SwapDb => flushes::database_swapped(&engine.backends).await,
            _ => {}
        }
        out.extend_from_slice(reply);
    }
}

async fn key_count(engine: &Engine) -> Result<KeyCount, Failure> {
    Ok(count_keys(&engine.backends.trust.links()?.shards).await?)
}
