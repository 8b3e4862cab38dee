//! One line of CLUSTER NODES. No I/O.

use std::ops::RangeInclusive;

use crate::config::Address;

pub const SLOTS: usize = 16384;

#[derive(Clone, Debug)]
pub struct NodeReport {
    pub id: String,
    pub ip: String,
    pub hostname: String,
    pub port: u16,
    /// Whether the node said this of itself. What others say of it may be old, and leaves out
    /// its migrations.
    pub is_self_reported: bool,
    pub is_primary: bool,
    pub has_failed: bool,
    pub config_epoch: u64,
    /// The rest of the line: its slots, and in brackets those that are moving in or out.
    pub claim: String,
}

impl NodeReport {
    /// `asked` is where the answer came from, since a node that has met no other has no IP.
    pub fn parse(line: &str, asked: &Address) -> Option<Self> {
        let fields: Vec<_> = line.trim_end().splitn(9, ' ').collect();
        let [id, place, flags, _, _, _, config_epoch, _, claim @ ..] = &fields[..] else {
            return None;
        };
        let flag = |name| flags.split(',').any(|flag| flag == name);
        let (socket, rest) = place.split_once('@')?;
        let (mut ip, port) = socket.rsplit_once(':')?;
        if let (true, Address::Tcp(asked)) = (ip.is_empty() && flag("myself"), asked) {
            ip = asked.rsplit_once(':')?.0.trim_matches(['[', ']']);
        }
        let is_member = !flag("handshake") && !flag("noaddr") && !ip.is_empty();
        is_member.then_some(Self {
            id: id.to_string(),
            ip: ip.to_owned(),
            hostname: rest.split(',').nth(1).unwrap_or_default().to_owned(),
            port: port.parse().ok()?,
            is_self_reported: flag("myself"),
            is_primary: flag("master"),
            has_failed: flag("fail"),
            config_epoch: config_epoch.parse().ok()?,
            claim: claim.concat(),
        })
    }

    /// A certificate names the host, so TLS prefers that to the IP.
    pub fn address(&self, tls: bool) -> Address {
        let host = if tls && !self.hostname.is_empty() { &self.hostname } else { &self.ip };
        Address::tcp(host, self.port)
    }

    pub fn slots(&self) -> impl Iterator<Item = usize> {
        let range = |text: &str| -> Option<RangeInclusive<usize>> {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse().ok()?..=last.parse().ok().filter(|&last| last < SLOTS)?)
        };
        self.claim.split(' ').filter_map(range).flatten()
    }

    pub fn moving_slots(&self) -> impl Iterator<Item = usize> {
        let slot = |text: &str| text.strip_prefix('[')?.split('-').next()?.parse().ok();
        self.claim.split(' ').filter_map(slot)
    }
}
