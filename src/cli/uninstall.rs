//! `throughline uninstall`

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::common::ConfigFile;
use crate::backends::Backends;
use crate::engine::write_behind::landed::{self, Removal};
use crate::engine::write_behind::queue::Backlog;
use crate::postgres::publication::{self, Owner};
use crate::store::key_scan::KeyScan;
use crate::store::shards::{Shard, Shards};
use crate::trust::record::Record;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load()?;
    super::common::block_on(async { uninstall(Backends::new(config, false)?).await })?;
    Ok(ExitCode::SUCCESS)
}

async fn uninstall(backends: Backends) -> anyhow::Result<()> {
    let shards =
        Shards::open(&backends.endpoint, &backends.names, backends.endpoint.timeout * 10, None);
    let shards = shards.await.context("Redis")?;
    let running = shards.count_proxies().await?;
    ensure!(
        running == 0,
        "{running} proxies are still running, and would put everything back; stop them first"
    );

    let Shard { link, names, .. } = shards.home();
    let Backlog { pending, rejected, .. } = Backlog::read(link, names).await?;
    ensure!(
        pending == 0,
        "{pending} keys have writes that are not in Postgres yet; start a proxy with their \
         write-behind maps, run TL.WAIT, and stop it again"
    );

    let schema = backends.schema.rebind().await.context("Postgres")?;
    schema
        .faults()
        .for_each(|fault| eprintln!("warning: this map's copies are left to expire: {fault}"));
    let owned = Record::read(&shards).await?.owned;
    let foreign = backends.ownership.foreign_keys(&shards, &schema).await?;
    for (_, map) in &foreign {
        eprintln!(
            "warning: '{}' matches keys that are no copies; its keys are left",
            map.config.key
        );
    }
    let ours = schema.maps().filter(|map| {
        owned.contains(&map.pattern.signature())
            && !foreign.iter().any(|(_, other)| Arc::ptr_eq(other, map))
    });
    // Trust goes first and ownership last, so that an interrupted run can be repeated.
    for Shard { link, names, .. } in &shards.all {
        link.call(&["UNLINK", &names.trust]).await?;
    }
    let (mut scan, mut deleted) = (KeyScan::new(schema.clone(), ours.cloned().collect()), 0);
    while !scan.is_done() {
        deleted += scan.delete_page(&shards).await?;
    }
    for Shard { link, names, .. } in &shards.all {
        link.call(&["UNLINK", &names.guards, &names.absent, &names.ledger, &names.owned]).await?;
    }
    let [state, _, order, tickets, kept] = names.queue_keys();
    link.call(&["UNLINK", &state, &order, &tickets]).await?;
    if rejected > 0 {
        println!("Left {rejected} writes that Postgres rejected in the Redis hash {kept}.");
    }
    println!("Removed {deleted} cached keys and the proxy's records from Redis.");
    match landed::remove(&backends.databases.control, &backends.names).await {
        Ok(Removal::WasMissing) => {}
        Ok(Removal::StillInUse) => {
            println!("Left the table {}, which another fleet uses.", landed::TABLE)
        }
        Ok(Removal::Dropped) => println!("Removed the table {} from Postgres.", landed::TABLE),
        Err(error) => eprintln!(
            "warning: {error}. Unless another fleet uses it, run as its owner: {}",
            landed::sql_to_drop()
        ),
    }

    let name = backends.config.get().postgres.publication.clone();
    let dropped = publication::remove(&backends.databases.control, &name).await;
    let owner = dropped.with_context(|| {
        format!("run this as the publication's owner: DROP PUBLICATION \"{name}\";")
    })?;
    match owner {
        Owner::Proxy => println!("Removed the publication \"{name}\" from Postgres."),
        Owner::Nobody => println!("Postgres has no publication \"{name}\"."),
        Owner::Another => println!(
            "Left the publication \"{name}\", which is not the proxy's. {}\nThen run this again.",
            publication::how_to_adopt(&name)
        ),
    }
    Ok(())
}
