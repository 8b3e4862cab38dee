//! Hits and pass-through, against Redis itself and other proxies.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::distance;
use crate::harness::{Client, Redis, encode};
use crate::lab::{Lab, REDIS, STRING_SHAPE, THROUGHLINE, TWEMPROXY, Twemproxy, WARM_UP, map};
use crate::load::{Batch, Load, write_key};
use crate::report::{Contest, Measure};
use crate::sample::Processes;

const MAPPED: &str = "bench:item:";
const UNMAPPED: &str = "bench:plain:";
const HASH_SHAPE: &str = r#"hash = ["value", "name", "visits"]"#;
const JSON_SHAPE: &str = r#"json = ["value", "name", "visits"]"#;

#[derive(Clone, Copy, PartialEq)]
enum Request {
    Get,
    HashGetAll,
    MultiGet,
    Transaction,
    GetAbsent,
    GetUnmapped,
    SetUnmapped,
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    measure: Measure,
    request: Request,
    shape: &'static str,
    maps: usize,
    keys: u64,
    zipf: bool,
    value_bytes: usize,
    connections: usize,
    pipeline: usize,
    round_trip: Option<Duration>,
    settings: &'static [(&'static str, &'static str)],
}

pub fn scenarios() -> Vec<Scenario> {
    let hot = |name, title| Scenario {
        name,
        title,
        measure: Measure::Rate,
        request: Request::Get,
        shape: STRING_SHAPE,
        maps: 1,
        keys: 1000,
        zipf: false,
        value_bytes: 100,
        connections: 50,
        pipeline: 16,
        round_trip: None,
        settings: &[],
    };
    let lone = |name, title| Scenario {
        connections: 1,
        pipeline: 1,
        measure: Measure::MedianLatency,
        ..hot(name, title)
    };
    let asking = |request, name, title| Scenario { request, ..hot(name, title) };
    vec![
        hot("hit-pipelined", "Hot GET, pipeline 16"),
        Scenario { pipeline: 1, ..hot("hit-unpipelined", "Hot GET, no pipeline") },
        Scenario {
            keys: 100,
            round_trip: Some(Duration::from_millis(1)),
            ..lone("hit-distant", "Hot GET, one client, Redis 1 ms away")
        },
        asking(Request::GetUnmapped, "unmapped-get", "Unmapped GET, pipeline 16"),
        asking(Request::SetUnmapped, "unmapped-set", "Unmapped SET, pipeline 16"),
        Scenario { shape: HASH_SHAPE, ..asking(Request::HashGetAll, "hash", "Hot HGETALL") },
        Scenario { shape: JSON_SHAPE, ..hot("json", "Hot GET of JSON") },
        asking(Request::MultiGet, "mget", "Hot MGET of 10 keys"),
        asking(Request::Transaction, "multi", "MULTI of two hot GETs"),
        asking(Request::GetAbsent, "absent", "GET of absent rows"),
        Scenario { value_bytes: 10, ..hot("size-10b", "Hot GET of 10 B") },
        Scenario { value_bytes: 10_000, ..hot("size-10kb", "Hot GET of 10 kB") },
        Scenario {
            value_bytes: 1_000_000,
            keys: 20,
            pipeline: 1,
            ..hot("size-1mb", "Hot GET of 1 MB, no pipeline")
        },
        Scenario {
            zipf: true,
            keys: 100_000,
            value_bytes: 420,
            settings: &[("local_cache.max_memory", "4MiB")],
            ..hot("zipf", "Zipf GET over ten times a 4 MiB local cache")
        },
        lone("one-client-hit", "Hot GET, one client"),
        Scenario {
            request: Request::GetUnmapped,
            ..lone("one-client-unmapped", "Unmapped GET, one client")
        },
        Scenario {
            connections: 5000,
            pipeline: 1,
            ..hot("connections", "Hot GET, 5,000 connections, no pipeline")
        },
        Scenario { maps: 100, ..hot("maps", "Hot GET on the last of 100 maps") },
    ]
}

impl Scenario {
    pub async fn run(self, lab: &Lab) -> Contest {
        lab.create_items(self.keys, self.value_bytes).await;
        let (behind_proxy, plain) = tokio::join!(Redis::start(), Redis::start());
        let reach = |redis: &Redis| match self.round_trip {
            Some(round_trip) => distance::relay(redis.address(), round_trip),
            None => redis.address(),
        };
        let others = (1..self.maps).map(|index| map(&format!("bench:other{index}:"), self.shape));
        let maps: String = others.chain([map(MAPPED, self.shape)]).collect();
        let config = lab.config(&maps, reach(&behind_proxy));
        let config = self.settings.iter().fold(config, |config, &(name, to)| config.set(name, to));
        let proxy = config.start().await;

        let mut contestants = vec![
            (THROUGHLINE, proxy.address(), lab.processes(Some(&proxy.process), &behind_proxy)),
            (REDIS, reach(&plain), lab.processes(None, &plain)),
        ];
        // twemproxy has no MULTI.
        let twemproxy = Twemproxy::start(reach(&plain)).await;
        if let Some(peer) = twemproxy.as_ref().filter(|_| self.request != Request::Transaction) {
            let processes = lab.processes(Some(&peer.process), &plain);
            contestants.push((TWEMPROXY, peer.port.address(), processes));
        }
        let mut copies = vec![plain.address()];
        for (name, address) in lab.options.also.iter().filter(|_| self.round_trip.is_none()) {
            contestants.push((name, *address, Processes::default()));
            copies.push(*address);
        }
        self.seed(proxy.address(), copies).await;

        let load = self.load();
        for &(_, address, processes) in &contestants {
            load.run(address, WARM_UP, processes).await;
        }
        let names: Vec<_> = contestants.iter().map(|contestant| contestant.0).collect();
        let turn = async |at: usize, length| {
            let (_, address, processes) = contestants[at];
            load.run(address, length, processes).await
        };
        let contestants = lab.interleave(&names, turn).await;
        Contest { title: self.title, measure: self.measure, contestants }
    }

    fn prefix(self) -> &'static str {
        match self.request {
            Request::GetUnmapped | Request::SetUnmapped => UNMAPPED,
            _ => MAPPED,
        }
    }

    /// Reads every row through the proxy, and gives the other contestants the same values.
    async fn seed(self, proxy: SocketAddr, mut copies: Vec<SocketAddr>) {
        if self.prefix() == UNMAPPED {
            copies.push(proxy);
        }
        let (read, write) =
            if self.shape == HASH_SHAPE { ("HGETALL", "HSET") } else { ("GET", "SET") };
        let mut source = Client::connect(proxy).await;
        for ids in (0..self.keys).collect::<Vec<_>>().chunks(500) {
            let reads: Vec<_> = ids.iter().map(|id| format!("{read} {MAPPED}{id}")).collect();
            let mut writes = Vec::new();
            for (id, reply) in ids.iter().zip(source.pipeline(&reads).await) {
                let key = format!("{}{id}", self.prefix());
                let value = if reply.items.is_empty() { vec![reply.text()] } else { reply.texts() };
                writes.extend(encode(&["DEL", &key]));
                writes.extend(encode(&[vec![write.into(), key], value].concat()));
            }
            for &address in &copies {
                let mut copy = Client::connect(address).await;
                copy.send_raw(&writes).await;
                copy.read_many(2 * ids.len()).await;
            }
        }
    }

    fn load(self) -> Load {
        let value = "x".repeat(self.value_bytes);
        let (prefix, log_keys) = (self.prefix(), (self.keys as f64 + 1.0).ln());
        // A log-uniform rank has Zipf's distribution with exponent 1.
        let id = move || match self.zipf {
            true => ((fastrand::f64() * log_keys).exp() as u64 - 1).min(self.keys - 1),
            false => fastrand::u64(..self.keys),
        };
        let requests = move |batch: &mut Batch| {
            match self.request {
                Request::Get | Request::GetUnmapped => batch.keyed("GET", prefix, id(), &[]),
                Request::GetAbsent => batch.keyed("GET", prefix, self.keys + id(), &[]),
                Request::HashGetAll => batch.keyed("HGETALL", prefix, id(), &[]),
                Request::SetUnmapped => batch.keyed("SET", prefix, id(), &[&value]),
                Request::MultiGet => {
                    let mut command = batch.command(11);
                    command.bulk(b"MGET");
                    (0..10).for_each(|_| write_key(&mut command, prefix, id()));
                }
                Request::Transaction => {
                    batch.command(1).bulk(b"MULTI");
                    (0..2).for_each(|_| batch.keyed("GET", prefix, id(), &[]));
                    batch.command(1).bulk(b"EXEC");
                }
            }
            true
        };
        Load {
            connections: self.connections,
            pipeline: self.pipeline,
            requests: Arc::new(requests),
            expects_nil: self.request == Request::GetAbsent,
        }
    }
}
