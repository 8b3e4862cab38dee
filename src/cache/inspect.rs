//! Questions about the cache itself.

use std::fmt::Write;

use bytes::Bytes;

use super::scripts::CENSUS;
use super::shards::Shard;
use super::{Cache, Failure};
use crate::mapping::map::Key;
use crate::postgres::sql;
use crate::resp::Frame;

/// The mapped database's keys, with the proxy's own apart.
pub struct Census {
    pub own: i64,
    pub others: i64,
    pub random: Option<Bytes>,
}

impl Cache {
    pub async fn census(&self) -> Result<Census, Failure> {
        let links = self.trust.links()?;
        let replies = links.shards.run_on_all(|shard| {
            let mut call = super::behind::queue::call(&shard.names, &CENSUS);
            call.key(&shard.names.owned).key(&shard.names.ledger).arg(&shard.names.prefix);
            call
        });
        let replies = replies.await?;
        let column = |nth: usize| replies.iter().filter_map(move |reply| reply.items().get(nth));
        let sum = |nth| column(nth).filter_map(Frame::integer).sum();
        let random = fastrand::choice(column(2).filter_map(Frame::bytes).collect::<Vec<_>>());
        Ok(Census { own: sum(0), others: sum(1), random: random.cloned() })
    }

    /// The text of TL.EXPLAIN.
    pub async fn explain(&self, key: &Key) -> String {
        let (map, config) = (&key.map, &key.map.config);
        let mut text = String::new();
        let mut line =
            |name: &str, value: &dyn std::fmt::Display| _ = write!(text, "{name}:{value}\r\n");
        line("key", &key.name.escape_ascii());
        line("map", &config.key);
        line("table", &map.lookup.relation.table.sql_name);
        line("mode", &config.mode);
        line("on_del", &if map.deletes_rows() { "delete-row" } else { "evict" });
        if map.loads_rows() {
            line("sql", &sql::load(&map.lookup, &map.value_fields(), &[]).sql.replace('\n', " "));
        }
        match self.trust.distrust(map) {
            Some(distrust) => line("trusted", &format!("no: {}", distrust.explanation)),
            None => line("trusted", &"yes"),
        }
        line(
            "cache",
            &self.state_in_redis(key).await.unwrap_or_else(|failure| failure.0.to_string()),
        );
        if map.writes_behind()
            && let Ok(pending) = self.has_pending_write(key).await
        {
            line("pending_write", &if pending { "yes" } else { "no" });
        }
        let epoch = self.trust.latest_epoch();
        let in_memory = epoch.is_some_and(|epoch| {
            epoch.local.as_ref().is_some_and(|l| l.view().get(&key.name).is_some())
        });
        line("in_memory", &if in_memory { "yes" } else { "no" });
        text
    }

    async fn state_in_redis(&self, key: &Key) -> Result<String, Failure> {
        let links = self.trust.links()?;
        let Shard { link, names, .. } = links.shards.of(&key.name);
        let has_field = async |hash: &str| {
            let reply = link.call(&[b"HEXISTS", hash.as_bytes(), &key.name]).await?;
            Ok::<_, Failure>(reply == Frame::Integer(1))
        };
        Ok(match link.call(&[&b"PTTL"[..], &key.name]).await?.integer() {
            Some(life @ 0..) => format!("cached for {life} ms more"),
            _ if has_field(&names.absent).await? => "cached as absent".into(),
            _ if has_field(&names.guards).await? => "not cached; being loaded or written".into(),
            _ => "not cached".into(),
        })
    }
}
