//! Keeps the proxy's internal keys and channel out of what clients see.

use std::sync::Arc;

use crate::resp::{Protocol, Writer, elements};
use crate::store::Names;

pub struct InternalKeyFilter {
    names: Arc<Names>,
    /// Whether MONITOR is showing the inside of one of the proxy's scripts.
    in_internal_script: bool,
}

impl InternalKeyFilter {
    pub fn new(names: Arc<Names>) -> Self {
        Self { names, in_internal_script: false }
    }

    /// Whether an encoded bulk string names a key or channel of the proxy's.
    pub fn is_internal(&self, encoded: &[u8]) -> bool {
        content(encoded).starts_with(self.names.prefix.as_bytes())
    }

    /// Relays a message or an invalidation, without the internal keys.
    pub fn relay_push(&self, frame: &[u8], out: &mut Vec<u8>) {
        let mentions_internal = memchr::memmem::find(frame, self.names.prefix.as_bytes()).is_some();
        let parts = mentions_internal.then(|| elements(frame)).flatten().unwrap_or_default();
        let [.., channel, payload] = parts[..] else {
            return out.extend_from_slice(frame);
        };
        if let Some(keys) = elements(payload) {
            if !keys.iter().all(|key| self.is_internal(key)) {
                out.extend_from_slice(&frame[..frame.len() - payload.len()]);
                self.filter_array(payload, out);
            }
            return;
        }
        let name = content(channel);
        let subject = || name.splitn(2, |&byte| byte == b':').nth(1).unwrap_or_default();
        let hidden = self.is_internal(channel)
            || name.starts_with(b"__keyspace@")
                && subject().starts_with(self.names.prefix.as_bytes())
            || name.starts_with(b"__keyevent@") && self.is_internal(payload);
        if !hidden {
            out.extend_from_slice(frame);
        }
    }

    pub fn hides_monitor_line(&mut self, line: &[u8]) -> bool {
        let has = |part: &[u8]| memchr::memmem::find(line, part).is_some();
        if !has(b" lua] ") {
            self.in_internal_script = has(format!(" \"{}", self.names.prefix).as_bytes());
        }
        self.in_internal_script
    }

    pub fn filter_scan_page(&self, reply: &[u8], out: &mut Vec<u8>) {
        let [_cursor, keys] = elements(reply).unwrap_or_default()[..] else {
            return out.extend_from_slice(reply);
        };
        out.extend_from_slice(&reply[..reply.len() - keys.len()]);
        self.filter_array(keys, out);
    }

    /// Shows an internal channel as having no subscribers, in a reply to PUBSUB NUMSUB.
    pub fn filter_subscriber_counts(&self, reply: &[u8], out: &mut Vec<u8>) {
        let parts = elements(reply).unwrap_or_default();
        let header_len = reply.len() - parts.iter().map(|part| part.len()).sum::<usize>();
        out.extend_from_slice(&reply[..header_len]);
        for pair in parts.chunks_exact(2) {
            out.extend_from_slice(pair[0]);
            out.extend_from_slice(if self.is_internal(pair[0]) { b":0\r\n" } else { pair[1] });
        }
    }

    pub fn filter_array(&self, array: &[u8], out: &mut Vec<u8>) {
        let Some(mut items) = elements(array) else {
            return out.extend_from_slice(array);
        };
        items.retain(|item| !self.is_internal(item));
        Writer::new(out, Protocol::Resp2).header(array[0], items.len());
        for item in items {
            out.extend_from_slice(item);
        }
    }
}

/// The content of an encoded bulk string.
fn content(encoded: &[u8]) -> &[u8] {
    let start = memchr::memchr(b'\n', encoded).map_or(0, |end| end + 1);
    encoded.get(start..encoded.len().saturating_sub(2)).unwrap_or_default()
}
