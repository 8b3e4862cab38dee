//! Which maps the trust record lists. Whenever a change to a map may have been missed, the follower
//! withdraws the map, purges its keys, and lists it again in a new epoch.

use std::collections::HashSet;
use std::sync::Arc;

use metrics::counter;

use super::leadership::Leadership;
use super::new_tables::NewTables;
use crate::backends::Backends;
use crate::copies::evictor::ChangeListener;
use crate::mapping::map::Map;
use crate::mapping::schema::Schema;
use crate::store::key_scan::KeyScan;
use crate::store::notice::Notice;
use crate::trust::record::map_field;

pub struct TrustedMaps {
    /// Whether a map's tables must be in the stream.
    follows_wal: bool,
    pub listener: Arc<dyn ChangeListener>,
    trusted: HashSet<u64>,
    purge: Option<(KeyScan, usize)>,
    pub new_tables: NewTables,
}

impl TrustedMaps {
    /// `inherited` is the maps that a predecessor listed.
    pub fn new(
        follows_wal: bool,
        inherited: HashSet<u64>,
        schema: &Schema,
        listener: Arc<dyn ChangeListener>,
    ) -> Self {
        let maps = schema.maps().filter(|map| inherited.contains(&map.fingerprint));
        let memberships = maps.filter_map(|map| memberships(schema, map)).flatten().collect();
        Self {
            follows_wal,
            listener,
            trusted: inherited,
            purge: None,
            new_tables: NewTables::new(memberships),
        }
    }

    pub fn is_purging(&self) -> bool {
        self.purge.is_some()
    }

    /// Redis has lost the record, and may have old copies back.
    pub fn forget(&mut self) {
        self.trusted.clear();
        self.purge = None;
    }

    pub async fn withdraw(
        &mut self,
        leadership: &mut Leadership,
        is_withdrawn: impl Fn(u64) -> bool,
    ) -> anyhow::Result<()> {
        let fields: Vec<_> = self
            .trusted
            .extract_if(|&fingerprint| is_withdrawn(fingerprint))
            .map(map_field)
            .collect();
        if fields.is_empty() {
            return Ok(());
        }
        leadership
            .edit(
                Some(Notice::NewEpoch),
                &fields.iter().map(|field| (field.as_str(), "")).collect::<Vec<_>>(),
            )
            .await
    }

    /// Takes one step toward trusting exactly the schema's maps.
    pub async fn advance(
        &mut self,
        backends: &Backends,
        leadership: &mut Leadership,
        schema: &Arc<Schema>,
    ) -> anyhow::Result<()> {
        if self.follows_wal {
            self.new_tables.use_schema(schema);
        }
        // What has been purged so far may be back.
        if leadership.reset {
            return Ok(());
        }
        let current = |fingerprint| schema.maps().any(|map| map.fingerprint == fingerprint);
        self.withdraw(leadership, |fingerprint| !current(fingerprint)).await?;
        if self
            .purge
            .as_ref()
            .is_some_and(|(scan, _)| scan.maps.iter().all(|map| current(map.fingerprint)))
        {
            return self.purge_page(leadership).await;
        }
        let missing = schema
            .maps()
            .filter(|map| !self.trusted.contains(&map.fingerprint) && backends.trust.owns(map));
        let mut missing: Vec<_> = missing.cloned().collect();
        if self.follows_wal {
            missing.retain(|map| {
                memberships(schema, map)
                    .is_some_and(|all| all.iter().all(|m| self.new_tables.is_streamed(m)))
            });
        }
        self.purge = (!missing.is_empty()).then(|| (KeyScan::new(schema.clone(), missing), 0));
        Ok(())
    }

    /// No copy can be stored while its map is withdrawn, so one pass finds them all.
    async fn purge_page(&mut self, leadership: &mut Leadership) -> anyhow::Result<()> {
        if let Some((scan, deleted)) = &mut self.purge {
            *deleted += scan.delete_page(&leadership.shards).await?;
        }
        // After a reset, Redis may have old copies back in the part already scanned.
        let Some((scan, deleted)) =
            self.purge.take_if(|(scan, _)| scan.is_done() && !leadership.reset)
        else {
            return Ok(());
        };
        for shard in &leadership.shards.all {
            shard.link.call(&["UNLINK", &shard.names.absent]).await?;
        }
        self.listener.purged(&leadership.shards, &scan.maps).await?;
        let fields: Vec<_> = scan.maps.iter().map(|map| map_field(map.fingerprint)).collect();
        let fields = fields
            .iter()
            .zip(&scan.maps)
            .map(|(field, map)| (field.as_str(), map.config.key.as_str()));
        leadership.edit(Some(Notice::NewEpoch), &fields.collect::<Vec<_>>()).await?;
        self.trusted.extend(scan.maps.iter().map(|map| map.fingerprint));
        counter!("throughline_purges_total").increment(1);
        tracing::info!(
            maps = scan.maps.len(),
            keys = deleted,
            "purged the copies of maps whose changes may have gone unseen"
        );
        Ok(())
    }
}

/// `None` if some table that the map depends on is not published.
fn memberships(schema: &Schema, map: &Arc<Map>) -> Option<Vec<String>> {
    let dependents = schema.dependents.iter().filter(|dependent| Arc::ptr_eq(&dependent.map, map));
    dependents
        .flat_map(|dependent| &dependent.relation.table.leaves)
        .map(|leaf| leaf.membership.clone())
        .collect()
}
