//! Finds the keys of some maps in Redis, to purge, audit or claim them.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;

use super::shards::{Shard, Shards};
use crate::glob;
use crate::mapping::map::Map;
use crate::mapping::schema::Schema;
use crate::redis::RedisError;
use crate::resp::{self, Frame};

const START: Bytes = Bytes::from_static(b"0");

/// Walks a page at a time, so that Redis serves others in between.
pub struct KeyScan {
    schema: Arc<Schema>,
    pub maps: Vec<Arc<Map>>,
    glob: String,
    /// The shard that is being walked, and the cursor there.
    cursor: Option<(usize, Bytes)>,
}

impl KeyScan {
    pub fn new(schema: Arc<Schema>, maps: Vec<Arc<Map>>) -> Self {
        let glob = match &maps[..] {
            [only] => only.pattern.glob(),
            _ => glob::escape(&common_prefix(&maps)) + "*",
        };
        let cursor = (!maps.is_empty()).then_some((0, START));
        Self { schema, maps, glob, cursor }
    }

    pub fn is_done(&self) -> bool {
        self.cursor.is_none()
    }

    /// The next keys that belong to the maps, each with its map.
    pub async fn page(&mut self, shards: &Shards) -> Result<Vec<(Bytes, Arc<Map>)>, RedisError> {
        let Some((place, cursor)) = &self.cursor else { return Ok(Vec::new()) };
        let Shard { link, names: own, .. } = &shards.all[*place];
        let scan: [&[u8]; 6] = [b"SCAN", cursor, b"MATCH", self.glob.as_bytes(), b"COUNT", b"1000"];
        let reply = link.call(&scan).await?;
        let [Frame::String(next), Frame::Array(names)] = reply.items() else {
            return Err(RedisError::unavailable("an odd reply to SCAN"));
        };
        self.cursor = match *next == START {
            true => (place + 1 < shards.all.len()).then_some((place + 1, START)),
            false => Some((*place, next.clone())),
        };
        let with_map = |name: &Bytes| {
            let map = self.schema.route(name)?.0.map.as_ref().ok()?;
            self.maps
                .iter()
                .any(|wanted| Arc::ptr_eq(wanted, map))
                .then(|| (name.clone(), map.clone()))
        };
        let names = names.iter().filter_map(Frame::bytes);
        Ok(names
            .filter(|name| !name.starts_with(own.prefix.as_bytes()))
            .filter_map(with_map)
            .collect())
    }

    /// Deletes the next page of keys, and returns how many there were.
    pub async fn delete_page(&mut self, shards: &Shards) -> Result<usize, RedisError> {
        let shard = &shards.all[self.cursor.as_ref().map_or(0, |(place, _)| *place)];
        let names: Vec<_> = self.page(shards).await?.into_iter().map(|(name, _)| name).collect();
        // A Cluster takes one slot's keys at a time, and refuses those that it does not serve.
        let most = if shard.node.is_some() { 1 } else { usize::MAX };
        let unlink = |names: &[Bytes]| resp::command(&[&["UNLINK".into()], names].concat());
        let commands: Vec<_> = names.chunks(most).map(unlink).collect();
        for result in
            join_all(commands.iter().map(|c| shard.link.exchange(c)).collect::<Vec<_>>()).await
        {
            result.or_else(|e| if e.has_code(&["MOVED"]) { Ok(Frame::Nil) } else { Err(e) })?;
        }
        Ok(names.len())
    }
}

fn common_prefix(maps: &[Arc<Map>]) -> String {
    let first = maps.first().map_or("", |map| map.pattern.prefix());
    let mut ends = (0..=first.len()).rev().filter_map(|end| first.get(..end));
    let common =
        ends.find(|prefix| maps.iter().all(|map| map.pattern.prefix().starts_with(prefix)));
    common.unwrap_or_default().to_owned()
}
