//! Which maps the record vouches for. Whatever breaks the chain has one answer: withdraw the map,
//! purge its keys, and vouch for it again in a new epoch.

use std::collections::HashSet;
use std::sync::Arc;

use metrics::counter;

use super::lease::Lease;
use super::settling::Settling;
use crate::backends::Backends;
use crate::copies::evictor::ChangeListener;
use crate::mapping::map::Map;
use crate::mapping::schema::Schema;
use crate::store::key_scan::KeyScan;
use crate::store::notice::Notice;
use crate::trust::record::map_field;

pub struct Vouching {
    /// Whether a map's tables must be in the stream.
    streamed: bool,
    pub listener: Arc<dyn ChangeListener>,
    vouched: HashSet<u64>,
    purge: Option<(KeyScan, usize)>,
    pub settling: Settling,
}

impl Vouching {
    /// `inherited` is what a predecessor vouched for.
    pub fn new(
        streamed: bool,
        inherited: HashSet<u64>,
        schema: &Schema,
        listener: Arc<dyn ChangeListener>,
    ) -> Self {
        let maps = schema.maps().filter(|map| inherited.contains(&map.fingerprint));
        let settled = maps.filter_map(|map| memberships(schema, map)).flatten().collect();
        Self {
            streamed,
            listener,
            vouched: inherited,
            purge: None,
            settling: Settling::new(settled),
        }
    }

    pub fn is_purging(&self) -> bool {
        self.purge.is_some()
    }

    /// Redis has lost the record, and may have old copies back.
    pub fn forget(&mut self) {
        self.vouched.clear();
        self.purge = None;
    }

    pub async fn withdraw(
        &mut self,
        lease: &mut Lease,
        doomed: impl Fn(u64) -> bool,
    ) -> anyhow::Result<()> {
        let fields: Vec<_> =
            self.vouched.extract_if(|&fingerprint| doomed(fingerprint)).map(map_field).collect();
        if fields.is_empty() {
            return Ok(());
        }
        lease
            .edit(
                Some(Notice::NewEpoch),
                &fields.iter().map(|field| (field.as_str(), "")).collect::<Vec<_>>(),
            )
            .await
    }

    /// Takes one step toward vouching for exactly the schema's maps.
    pub async fn advance(
        &mut self,
        backends: &Backends,
        lease: &mut Lease,
        schema: &Arc<Schema>,
    ) -> anyhow::Result<()> {
        if self.streamed {
            self.settling.use_schema(schema);
        }
        // What has been purged so far may be back.
        if lease.reset {
            return Ok(());
        }
        let current = |fingerprint| schema.maps().any(|map| map.fingerprint == fingerprint);
        self.withdraw(lease, |fingerprint| !current(fingerprint)).await?;
        if self
            .purge
            .as_ref()
            .is_some_and(|(scan, _)| scan.maps.iter().all(|map| current(map.fingerprint)))
        {
            return self.purge_page(lease).await;
        }
        let missing = schema
            .maps()
            .filter(|map| !self.vouched.contains(&map.fingerprint) && backends.trust.owns(map));
        let mut missing: Vec<_> = missing.cloned().collect();
        if self.streamed {
            missing.retain(|map| {
                memberships(schema, map)
                    .is_some_and(|all| all.iter().all(|m| self.settling.is_settled(m)))
            });
        }
        self.purge = (!missing.is_empty()).then(|| (KeyScan::new(schema.clone(), missing), 0));
        Ok(())
    }

    /// No copy can be stored while its map is withdrawn, so one pass finds them all.
    async fn purge_page(&mut self, lease: &mut Lease) -> anyhow::Result<()> {
        if let Some((scan, deleted)) = &mut self.purge {
            *deleted += scan.delete_page(&lease.shards).await?;
        }
        // After a reset, Redis may have old copies back in the part already scanned.
        let Some((scan, deleted)) = self.purge.take_if(|(scan, _)| scan.is_done() && !lease.reset)
        else {
            return Ok(());
        };
        for shard in &lease.shards.all {
            shard.link.call(&["UNLINK", &shard.names.absent]).await?;
        }
        self.listener.purged(&lease.shards, &scan.maps).await?;
        let fields: Vec<_> = scan.maps.iter().map(|map| map_field(map.fingerprint)).collect();
        let fields = fields
            .iter()
            .zip(&scan.maps)
            .map(|(field, map)| (field.as_str(), map.config.key.as_str()));
        lease.edit(Some(Notice::NewEpoch), &fields.collect::<Vec<_>>()).await?;
        self.vouched.extend(scan.maps.iter().map(|map| map.fingerprint));
        counter!("throughline_purges_total").increment(1);
        tracing::info!(maps = scan.maps.len(), keys = deleted, "purged");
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
