//! Finds the keys of some maps in Redis, to purge, audit or claim them.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;

use super::shards::{Shard, Shards};
use crate::mapping::map::Map;
use crate::mapping::pattern::Pattern;
use crate::mapping::schema::Schema;
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::{glob, resp};

const START: Bytes = Bytes::from_static(b"0");

/// Walks the keys that may match some patterns, a page at a time, so that Redis serves others in
/// between.
pub struct NameScan {
    glob: String,
    /// The shard that is being walked, and the cursor there.
    cursor: Option<(usize, Bytes)>,
}

impl NameScan {
    pub fn new<'a>(patterns: impl Iterator<Item = &'a Pattern>) -> Self {
        let patterns: Vec<_> = patterns.collect();
        let glob = match &patterns[..] {
            [only] => only.glob(),
            _ => glob::escape(common_prefix(&patterns)) + "*",
        };
        Self { glob, cursor: (!patterns.is_empty()).then_some((0, START)) }
    }

    /// The next names, and the shard that has them. `None` at the end.
    pub async fn page<'s>(
        &mut self,
        shards: &'s Shards,
    ) -> Result<Option<(&'s Shard, Vec<Bytes>)>, RedisError> {
        let Some((place, cursor)) = &self.cursor else { return Ok(None) };
        let shard = &shards.all[*place];
        let scan: [&[u8]; 6] = [b"SCAN", cursor, b"MATCH", self.glob.as_bytes(), b"COUNT", b"1000"];
        let reply = shard.link.call(&scan).await?;
        let [Frame::String(next), Frame::Array(names)] = reply.items() else {
            return Err(RedisError::unavailable("an odd reply to SCAN"));
        };
        self.cursor = match *next == START {
            true => (place + 1 < shards.all.len()).then_some((place + 1, START)),
            false => Some((*place, next.clone())),
        };
        let is_own = |name: &Bytes| name.starts_with(shard.names.prefix.as_bytes());
        let names = names.iter().filter_map(Frame::bytes).filter(|name| !is_own(name));
        Ok(Some((shard, names.cloned().collect())))
    }
}

/// Walks the keys of some of a schema's maps.
pub struct KeyScan {
    schema: Arc<Schema>,
    pub maps: Vec<Arc<Map>>,
    names: NameScan,
}

impl KeyScan {
    pub fn new(schema: Arc<Schema>, maps: Vec<Arc<Map>>) -> Self {
        Self { names: NameScan::new(maps.iter().map(|map| &map.pattern)), schema, maps }
    }

    pub fn is_done(&self) -> bool {
        self.names.cursor.is_none()
    }

    /// The next keys that belong to the maps, each with its map.
    pub async fn page(&mut self, shards: &Shards) -> Result<Vec<(Bytes, Arc<Map>)>, RedisError> {
        let Some((_, names)) = self.names.page(shards).await? else { return Ok(Vec::new()) };
        Ok(names.into_iter().filter_map(|name| Some((name.clone(), self.map_of(&name)?))).collect())
    }

    fn map_of(&self, name: &[u8]) -> Option<Arc<Map>> {
        let map = self.schema.route(name)?.0.map.as_ref().ok()?;
        self.maps.iter().any(|wanted| Arc::ptr_eq(wanted, map)).then(|| map.clone())
    }

    /// Deletes the next page of keys, and returns how many there were.
    pub async fn delete_page(&mut self, shards: &Shards) -> Result<usize, RedisError> {
        let Some((shard, mut names)) = self.names.page(shards).await? else { return Ok(0) };
        names.retain(|name| self.map_of(name).is_some());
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

fn common_prefix<'a>(patterns: &[&'a Pattern]) -> &'a str {
    let first = patterns.first().map_or("", |pattern| pattern.prefix());
    let mut ends = (0..=first.len()).rev().filter_map(|end| first.get(..end));
    let common = ends.find(|prefix| patterns.iter().all(|p| p.prefix().starts_with(prefix)));
    common.unwrap_or_default()
}
