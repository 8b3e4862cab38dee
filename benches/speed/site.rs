//! The application on fresh servers: on plain Redis, or through a proxy with one map.

use std::net::SocketAddr;
use std::time::Duration;

use crate::application::{Application, Jobs, PREFIX, Strategy, Tasks};
use crate::distance;
use crate::harness::{Proxy, Redis};
use crate::lab::{Lab, map};
use crate::options::Mode;
use crate::sample::{Processes, Sample};

const FAR_ROUND_TRIP: Duration = Duration::from_micros(600);

/// How far Redis and Postgres are from both the application and its proxy.
#[derive(Clone, Copy, PartialEq)]
pub enum Distance {
    Near,
    Far,
}

impl Distance {
    fn reach(self, server: SocketAddr) -> SocketAddr {
        match self {
            Self::Near => server,
            Self::Far => distance::relay(server, FAR_ROUND_TRIP),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub distance: Distance,
    pub tasks: Tasks,
    /// The column of `items` that a key holds.
    pub column: &'static str,
}

/// A site has its own Redis and proxy. So its cache starts cold, and no follower burdens plain Redis.
pub struct Site {
    pub application: Application,
    processes: Processes,
    _servers: (Option<Proxy>, Redis),
}

impl Site {
    /// With no `mode` there is no proxy.
    pub async fn start(lab: &Lab, layout: Layout, mode: Option<Mode>) -> Self {
        let redis = Redis::start().await;
        let redis_address = layout.distance.reach(redis.address());
        let postgres_address = layout.distance.reach(lab.postgres.address());
        let postgres_url = format!("postgres://app@{postgres_address}/shop");
        let mut proxy = None;
        if let Some(mode) = mode {
            let config = lab.config(&map_in(mode, layout.column), redis_address);
            proxy = Some(config.set("postgres.url", postgres_url.as_str()).start().await);
        }
        let strategy = match mode {
            None | Some(Mode::Aside) => Strategy::CacheAside,
            Some(Mode::ReadThrough) => Strategy::ReadThrough,
            Some(Mode::WriteThrough) => Strategy::WriteThrough,
        };
        let cache = proxy.as_ref().map_or(redis_address, Proxy::address);
        Self {
            application: Application::connect(strategy, layout.tasks, &postgres_url, cache).await,
            processes: lab.processes(proxy.as_ref().map(|proxy| &proxy.process), &redis),
            _servers: (proxy, redis),
        }
    }

    pub async fn run(&self, jobs: &Jobs, length: Duration) -> Sample {
        self.application.run(jobs, length, self.processes).await
    }
}

fn map_in(mode: Mode, column: &str) -> String {
    let shape = format!("string = '{column}'");
    let start = format!("[[map]]\nkey = '{PREFIX}<id>'\ntable = 'items'\nmode = '{}'", mode.name());
    match mode {
        Mode::WriteThrough => map(PREFIX, &shape),
        Mode::ReadThrough => format!("{start}\n{shape}\n"),
        Mode::Aside => format!("{start}\n"),
    }
}
