//! SCAN, over one primary after another.
//!
//! A key that moves to a node which has been scanned already would be missed. So a scan ends only
//! if the layout is the one that it began with, and otherwise starts again, as SCAN may repeat keys.

use bytes::Bytes;

use super::layout::Layout;
use super::merge::{self, error};
use super::node_links::NodeLinks;
use crate::redis::error::RedisError;
use crate::resp::{self, Args, Frame, elements};

/// These leave a node's own cursor room below 2^53, past which JavaScript clients lose digits.
const NODE_BITS: u32 = 10;
const LAYOUT_BITS: u32 = 16;

const RESHARDING: &str = "ERR Redis: slots are moving, so this SCAN could miss keys; repeat it once \
                          the resharding has ended";

struct Cursor {
    /// A position in `Layout::primaries`.
    node: u64,
    /// Part of the digest of the layout that the scan began with. Never 0.
    layout: u64,
    on_node: u64,
}

impl Cursor {
    fn start(layout: &Layout) -> Self {
        Self { node: 0, layout: (layout.digest % (1 << LAYOUT_BITS)).max(1), on_node: 0 }
    }

    fn decode(number: u64) -> Self {
        Self {
            node: number % (1 << NODE_BITS),
            layout: (number >> NODE_BITS) % (1 << LAYOUT_BITS),
            on_node: number >> (NODE_BITS + LAYOUT_BITS),
        }
    }

    fn encode(&self) -> u64 {
        (self.on_node << LAYOUT_BITS | self.layout) << NODE_BITS | self.node
    }
}

pub async fn scan(nodes: &NodeLinks, args: Args<'_>) -> Result<Bytes, RedisError> {
    let layout = nodes.cluster.layout().await?;
    let mut cursor = match str::from_utf8(&args[1]).ok().and_then(|text| text.parse().ok()) {
        None => return Ok(error("ERR invalid cursor")),
        Some(0) => Cursor::start(&layout),
        Some(number) => Cursor::decode(number),
    };
    let mut keys = Bytes::from_static(b"*0\r\n");
    if let Some(node) = layout.primaries.get(cursor.node as usize) {
        let (on_node, mut words) = (cursor.on_node.to_string(), Vec::from_iter(args.iter()));
        words[1] = on_node.as_bytes();
        let reply = nodes.link(node).await?.send([&resp::command(&words)[..]]).await?;
        let Some(&[next, found]) = elements(&reply).as_deref() else { return Ok(reply) };
        let next = Frame::parse(&reply.slice_ref(next)).ok().and_then(|next| next.integer());
        keys = reply.slice_ref(found);
        cursor.on_node = next.unwrap_or(0).unsigned_abs();
        cursor.node += u64::from(cursor.on_node == 0);
    }
    let mut next = cursor.encode();
    if cursor.node as usize >= layout.primaries.len() {
        let now = nodes.cluster.survey().await?;
        if now.is_resharding() {
            return Ok(error(RESHARDING));
        }
        let again = Cursor::start(&now);
        next = if again.layout == cursor.layout { 0 } else { again.encode() };
    }
    Ok(merge::encode(|out| {
        out.array(2);
        out.bulk(next.to_string().as_bytes());
        out.raw(&keys);
    }))
}
