//! TL.EXPLAIN.

use std::fmt::Write;

use super::read_through::PendingWrites;
use super::write_behind::Overlay;
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::postgres::sql;
use crate::resp::Frame;
use crate::store::shards::Shard;
use crate::trust::Trust;

/// The text of TL.EXPLAIN.
pub async fn explain(trust: &Trust, overlay: &Overlay, key: &Key) -> String {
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
    match trust.distrust(map) {
        Some(distrust) => line("trusted", &format!("no: {}", distrust.explanation)),
        None => line("trusted", &"yes"),
    }
    line("cache", &state_in_redis(trust, key).await.unwrap_or_else(|failure| failure.line()));
    if overlay.covers(map)
        && let Ok(pending) = overlay.has_pending_write(key).await
    {
        line("pending_write", &if pending { "yes" } else { "no" });
    }
    let epoch = trust.latest_epoch();
    let in_memory = epoch.is_some_and(|epoch| {
        epoch.local.as_ref().is_some_and(|l| l.view().get(&key.name).is_some())
    });
    line("in_memory", &if in_memory { "yes" } else { "no" });
    text
}

async fn state_in_redis(trust: &Trust, key: &Key) -> Result<String, Failure> {
    let links = trust.links()?;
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
