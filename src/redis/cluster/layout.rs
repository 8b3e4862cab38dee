//! Which primary serves which slot. No I/O.

use std::cmp::Reverse;
use std::sync::Arc;

use indexmap::IndexMap;
use tokio_util::sync::CancellationToken;

use super::report::{NodeReport, SLOTS};
use crate::config::Address;

pub fn slot_of(key: &[u8]) -> usize {
    redis_protocol::redis_keyslot(key).into()
}

pub struct Node {
    pub report: NodeReport,
    pub address: Address,
    /// A hash tag whose slot the node serves. Empty if it serves none.
    pub tag: String,
    /// Closes the connections to the node, once it is silent and another has taken its slots.
    pub moved: CancellationToken,
}

pub struct Layout {
    /// The primaries that have slots, and then those that have none. Commands without a key go to
    /// the first. It is the owner of the highest slot, which `redis-cli` moves last.
    pub primaries: Vec<Arc<Node>>,
    shards: usize,
    owners: Vec<u16>,
    /// Whether each shard has answered, no slot is moving, and no two nodes claim the same slot.
    pub is_at_rest: bool,
    /// Differs once a slot has moved or begun to, or a primary has changed. All proxies agree on it.
    pub digest: u64,
}

impl Layout {
    /// `reports` is what any number of nodes said. `None` if no slot is served.
    pub fn new(reports: &[NodeReport], tls: bool, previous: Option<&Self>) -> Option<Self> {
        let mut best = IndexMap::<&str, &NodeReport>::new();
        for report in reports {
            let known = best.entry(&report.id).or_insert(report);
            if (report.is_self_reported, report.config_epoch)
                > (known.is_self_reported, known.config_epoch)
            {
                *known = report;
            }
        }
        best.retain(|_, report| report.is_primary);
        best.sort_by_key(|&id, report| (report.config_epoch, id));
        // Gossip fills the gap left by a slot that moved between two answers. As in Redis, the
        // highest epoch wins a slot that two claim.
        let mut owners = vec![None; SLOTS];
        for report in reports.iter().chain(best.values().copied()) {
            if let Some(nth) = best.get_index_of(report.id.as_str()) {
                report.slots().for_each(|slot| owners[slot] = Some(nth));
            }
        }
        let last_slot = |nth: usize| owners.iter().rposition(|&owner| owner == Some(nth));
        let mut order: Vec<_> = (0..best.len()).collect();
        order.retain(|&nth| best[nth].is_self_reported || last_slot(nth).is_some());
        order.sort_by_cached_key(|&nth| Reverse(last_slot(nth)));

        let mut places = vec![0; best.len()];
        let (mut primaries, mut is_at_rest) = (Vec::new(), true);
        for nth in order {
            let (report, serves) = (best[nth], |slot: usize| owners[slot] == Some(nth));
            is_at_rest &= report.is_self_reported
                && report.moving_slots().next().is_none()
                && report.slots().eq((0..SLOTS).filter(|&slot| serves(slot)));
            let known = previous.and_then(|layout| layout.find(&report.id));
            places[nth] = primaries.len() as u16;
            primaries.push(Arc::new(Node {
                report: report.clone(),
                address: report.address(tls),
                tag: choose_tag(report, serves),
                moved: known.map(|node| node.moved.clone()).unwrap_or_default(),
            }));
        }
        let shards = primaries.iter().filter(|node| !node.tag.is_empty()).count();
        let owners = owners.iter().map(|owner| owner.map_or(0, |nth| places[nth])).collect();
        let digest = digest(&primaries);
        (shards > 0).then_some(Self { primaries, shards, owners, is_at_rest, digest })
    }

    pub fn shards(&self) -> &[Arc<Node>] {
        &self.primaries[..self.shards]
    }

    pub fn home(&self) -> &Arc<Node> {
        &self.primaries[0]
    }

    /// A position in `shards`. For a slot that nobody serves, the first, which will say so.
    #[inline]
    pub fn owner(&self, slot: usize) -> usize {
        self.owners[slot].into()
    }

    pub fn is_resharding(&self) -> bool {
        self.primaries.iter().any(|node| node.report.moving_slots().next().is_some())
    }

    pub fn has_same_primaries(&self, other: &Self) -> bool {
        self.primaries.len() == other.primaries.len()
            && self.primaries.iter().all(|node| other.find(&node.report.id).is_some())
    }

    pub fn find(&self, id: &str) -> Option<&Arc<Node>> {
        self.primaries.iter().find(|node| node.report.id == id)
    }
}

fn digest(primaries: &[Arc<Node>]) -> u64 {
    let mut hash = sha1_smol::Sha1::new();
    for NodeReport { id, config_epoch, claim, .. } in primaries.iter().map(|node| &node.report) {
        hash.update(format!("{id} {config_epoch} {claim}\n").as_bytes());
    }
    hash.digest().bytes()[..8].iter().fold(0, |digest, &byte| digest << 8 | u64::from(byte))
}

/// The lowest number that hashes to one of the node's slots. Unless that slot moves, the node keeps
/// its tag through a resharding.
fn choose_tag(report: &NodeReport, serves: impl Fn(usize) -> bool) -> String {
    let moving: Vec<_> = report.moving_slots().collect();
    let is_steady = |slot| serves(slot) && !moving.contains(&slot);
    let first = |fits: &dyn Fn(usize) -> bool| {
        let mut tags = (0u32..).map(|number| number.to_string());
        (0..SLOTS).any(fits).then(|| tags.find(|tag| fits(slot_of(tag.as_bytes()))))?
    };
    first(&is_steady).or_else(|| first(&serves)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(lines: &[&str]) -> Layout {
        let asked = Address::tcp("127.0.0.1", 1);
        let reports: Vec<_> =
            lines.iter().filter_map(|line| NodeReport::parse(line, &asked)).collect();
        Layout::new(&reports, false, None).unwrap()
    }

    fn owner(layout: &Layout, slot: usize) -> &str {
        &layout.shards()[layout.owner(slot)].report.id
    }

    #[test]
    fn a_node_knows_its_slots_better_than_gossip_does() {
        let layout = layout(&[
            "a :1@2 myself,master - 0 0 1 connected 0-99",
            "b 127.0.0.1:3@4 master - 0 0 2 connected 99-16383",
            "b 127.0.0.1:3@4 myself,master - 0 0 2 connected 100-16383",
        ]);
        assert_eq!((owner(&layout, 99), owner(&layout, 100)), ("a", "b"));
        assert!(layout.is_at_rest);
    }

    #[test]
    fn a_deposed_primary_that_has_not_heard_loses_its_slots() {
        let layout = layout(&[
            "new 127.0.0.1:3@4 myself,master - 0 0 7 connected 0-16383",
            "old 127.0.0.1:1@2 myself,master - 0 0 1 connected 0-16383",
        ]);
        assert_eq!((owner(&layout, 0), layout.shards().len()), ("new", 1));
        assert!(!layout.is_at_rest);
    }

    #[test]
    fn a_tag_avoids_a_slot_that_is_moving() {
        let moving = slot_of(b"0");
        let layout = layout(&[&format!("a :1@2 myself,master - 0 0 1 up 0-16383 [{moving}->-b]")]);
        assert_eq!(layout.home().tag, "1");
        assert!(!layout.is_at_rest);
    }
}
