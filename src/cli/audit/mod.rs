//! `throughline audit`: walks the cache at a bounded rate, and compares it with Postgres.

mod compare;
mod findings;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};

use self::compare::{Auditor, Observation};
use self::findings::Findings;
use super::common::ConfigFile;
use crate::backends::Backends;
use crate::config::{Config, ConfigError, Mode};
use crate::mapping::map::Map;
use crate::mapping::schema::Schema;
use crate::resp::Frame;
use crate::store::key_scan::KeyScan;
use crate::store::shards::Shard;
use crate::trust::record::Record;

/// Keys in one SELECT and one burst of Redis calls.
const MAX_BATCH: usize = 200;
/// A page of a scan counts toward the rate as at least this many keys.
const PAGE_COST: usize = 20;
/// Suspects hold values, so they are checked again before they take much memory.
const MAX_SUSPECTS: usize = 10_000;

#[derive(clap::Args)]
#[command(
    after_help = "It prints keys, never values. It exits with 1 on a mismatch, repaired or not, and \
with 2 if it cannot finish.

Examples:
  throughline audit --config throughline.toml
  throughline audit --config throughline.toml --sample 1 --rate 500 --json"
)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Compare only this share of the keys, chosen at random
    #[arg(long, value_name = "PERCENT", default_value = "100", value_parser = share)]
    sample: f64,
    /// The most keys to compare in a second
    #[arg(long, value_name = "KEYS", default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// Evict each key that does not match
    #[arg(long)]
    repair: bool,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

fn share(percent: &str) -> Result<f64, &'static str> {
    let percent = percent.trim_end_matches('%').parse::<f64>().ok();
    let share = percent.filter(|percent| *percent > 0.0 && *percent <= 100.0).map(|p| p / 100.0);
    share.ok_or("use a percentage above 0 and up to 100")
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut config = args.config.load()?;
    super::common::be_patient(&mut config);
    // Status 1 must mean a mismatch and nothing else.
    let findings = super::common::block_on(audit(config, &args))
        .map_err(|error| ConfigError::new(format!("the audit did not finish: {error:#}")))?;
    findings.print(args.json)?;
    Ok(if findings.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn audit(config: Config, args: &Args) -> anyhow::Result<Findings> {
    let auditor = Auditor::connect(Backends::new(config, false)?).await?;
    let schema = auditor.backends.schema.current();
    if let Some(fault) = schema.faults().next() {
        anyhow::bail!("{fault}");
    }
    let mut findings = Findings::default();
    let record = Record::read(&auditor.shards).await?;
    let maps =
        schema.maps().filter(|map| is_auditable(map, &record, &mut findings)).cloned().collect();
    let mut walk = Walk {
        args,
        auditor: &auditor,
        schema,
        maps,
        findings,
        suspects: Vec::new(),
        last_suspected: Instant::now(),
        next_batch: Instant::now(),
    };
    walk.copies().await?;
    walk.absences().await?;
    walk.recheck_suspects().await?;
    Ok(walk.findings)
}

fn is_auditable(map: &Map, record: &Record, findings: &mut Findings) -> bool {
    let (auditable, note) = match map.config.mode {
        Mode::Aside => {
            (false, "is skipped: only the application knows what an aside value should be")
        }
        _ if !record.owned.contains(&map.pattern.signature()) => {
            (false, "is skipped: no proxy has claimed its keys in this Redis")
        }
        _ if !record.has_leader() || !record.fingerprints.contains(&map.fingerprint) => {
            (true, "is not being followed as configured here, so its copies may be old and unused")
        }
        _ => return true,
    };
    findings.note(format!("map '{}' {note}", map.config.key));
    auditable
}

struct Walk<'a> {
    args: &'a Args,
    auditor: &'a Auditor,
    schema: Arc<Schema>,
    maps: Vec<Arc<Map>>,
    findings: Findings,
    suspects: Vec<Observation>,
    last_suspected: Instant,
    next_batch: Instant,
}

impl Walk<'_> {
    async fn copies(&mut self) -> anyhow::Result<()> {
        let mut scan = KeyScan::new(self.schema.clone(), self.maps.clone());
        while !scan.is_done() {
            let page = scan.page(&self.auditor.shards).await?;
            self.compare(page.iter().map(|(name, _)| name)).await?;
        }
        Ok(())
    }

    /// A row that is wrongly remembered as absent is a stale nil.
    async fn absences(&mut self) -> anyhow::Result<()> {
        for shard in &self.auditor.shards.all {
            self.absences_on(shard).await?;
        }
        Ok(())
    }

    async fn absences_on(&mut self, shard: &Shard) -> anyhow::Result<()> {
        let mut cursor = Bytes::from_static(b"0");
        loop {
            let scan: [&[u8]; 5] =
                [b"HSCAN", shard.names.absent.as_bytes(), &cursor, b"COUNT", b"1000"];
            let reply = shard.link.call(&scan).await?;
            let [Frame::String(next), Frame::Array(fields)] = reply.items() else {
                anyhow::bail!("an odd reply to HSCAN");
            };
            self.compare(fields.iter().step_by(2).filter_map(Frame::bytes)).await?;
            if next == "0" {
                return Ok(());
            }
            cursor = next.clone();
        }
    }

    async fn compare(&mut self, names: impl Iterator<Item = &Bytes>) -> anyhow::Result<()> {
        let audited = |name: &Bytes| {
            // The proxy never reads a key under any but its normal name.
            let key = self.schema.key(name).filter(|key| key.name == name)?;
            self.maps.iter().any(|map| Arc::ptr_eq(map, &key.map)).then_some(key)
        };
        let sampled = names.filter(|_| fastrand::f64() < self.args.sample);
        let keys: Vec<_> = sampled.filter_map(audited).collect();
        // Without this, a walk among few mapped keys would scan Redis as fast as it answers.
        self.pace(PAGE_COST.saturating_sub(keys.len())).await;
        for batch in keys.chunks(MAX_BATCH.min(self.args.rate as usize)) {
            self.pace(batch.len()).await;
            let observations = self.auditor.observe(batch).await?;
            let pending = observations.iter().filter(|seen| seen.is_pending).count();
            self.findings.count(observations.len() - pending, pending);
            for suspect in observations.into_iter().filter(|seen| seen.discrepancy().is_some()) {
                self.suspects.push(suspect);
                self.last_suspected = Instant::now();
            }
            if self.suspects.len() >= MAX_SUSPECTS {
                self.recheck_suspects().await?;
            }
        }
        self.findings.show_progress(self.suspects.len());
        Ok(())
    }

    /// A copy may lag behind its row for `max_staleness`, so a suspect gets that long to vanish.
    async fn recheck_suspects(&mut self) -> anyhow::Result<()> {
        if self.suspects.is_empty() {
            return Ok(());
        }
        sleep_until(self.last_suspected + self.auditor.backends.config.get().changes.max_staleness)
            .await;
        for batch in
            std::mem::take(&mut self.suspects).chunks(MAX_BATCH.min(self.args.rate as usize))
        {
            self.pace(batch.len()).await;
            let confirmed = self.auditor.confirm(batch).await?;
            if self.args.repair {
                self.auditor.evict(confirmed.iter().map(|(key, _)| key)).await?;
            }
            for (key, discrepancy) in confirmed {
                self.findings.mismatch(&key, discrepancy, self.args.repair);
            }
        }
        Ok(())
    }

    async fn pace(&mut self, keys: usize) {
        self.findings.show_progress(self.suspects.len());
        sleep_until(self.next_batch).await;
        self.next_batch = Instant::now() + Duration::from_secs(keys as u64) / self.args.rate;
    }
}
