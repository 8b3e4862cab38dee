//! `throughline serve`

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

use super::common::ConfigFile;
use crate::config::Config;
use crate::server::Server;
use crate::{net, telemetry};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Delete keys that match a new map and were in Redis first, instead of refusing to start
    #[arg(long)]
    purge_existing_keys: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load()?;
    telemetry::init_logs(&config.log);
    net::raise_open_file_limit();
    // This count respects a container's CPU limit. One core is left to the kernel's network work
    // and to the application: on two, a second thread makes the proxy slower.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = match config.threads.unwrap_or((cores - 1).max(1)) {
        1 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }?;
    let outcome = runtime.block_on(serve(config, &args));
    runtime.shutdown_background();
    outcome.map(|()| ExitCode::SUCCESS)
}

async fn serve(config: Config, args: &Args) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut stop = std::pin::pin!(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    let (metrics, http_listen) = (telemetry::install_metrics(), config.http_listen.clone());
    let server = tokio::select! {
        server = Server::start(config, args.purge_existing_keys) => server?,
        () = &mut stop => return Ok(()),
    };
    let (ready, mut http) = (Arc::new(AtomicBool::new(true)), String::from("off"));
    if let Some(address) = http_listen {
        let listener = TcpListener::bind(&address)
            .await
            .with_context(|| format!("cannot listen on {address} (http_listen)"))?;
        http = listener.local_addr()?.to_string();
        tokio::spawn(telemetry::serve_http(listener, metrics, ready.clone()));
    }
    tracing::info!(address = %server.listener.local_address(), %http, "listening");
    let reload_on_signal = async {
        while hang_up.recv().await.is_some() {
            match async { server.reload(args.config.load()?).await }.await {
                Ok(()) => tracing::info!("reloaded the maps and certificates"),
                Err(error) => {
                    tracing::error!("not reloaded; the old configuration stays: {error:#}")
                }
            }
        }
    };
    tokio::select! {
        () = server.accept_clients() => {}
        () = reload_on_signal => {}
        () = stop => {}
    }
    tracing::info!("stopping");
    ready.store(false, Relaxed);
    server.shut_down().await;
    Ok(())
}
