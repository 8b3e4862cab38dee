//! A closed-loop load generator on one thread, as redis-benchmark is.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use throughline::resp::{Protocol, ReplyScanner, Writer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::harness::PATIENCE;
use crate::sample::{Meter, Processes, Sample, Tally};

/// The commands of one write to the socket.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    commands: usize,
}

impl Batch {
    pub fn command(&mut self, words: usize) -> Writer<'_> {
        self.commands += 1;
        let mut writer = Writer::new(&mut self.bytes, Protocol::Resp2);
        writer.array(words);
        writer
    }

    /// `name prefix<id> rest…`
    pub fn keyed(&mut self, name: &str, prefix: &str, id: u64, rest: &[&str]) {
        let mut command = self.command(2 + rest.len());
        command.bulk(name.as_bytes());
        write_key(&mut command, prefix, id);
        rest.iter().for_each(|word| command.bulk(word.as_bytes()));
    }
}

pub fn write_key(command: &mut Writer, prefix: &str, id: u64) {
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(id);
    command.header(b'$', prefix.len() + digits.len());
    [prefix, digits, "\r\n"].into_iter().for_each(|part| command.raw(part.as_bytes()));
}

/// Adds one request to a batch, or returns false when there are none left.
pub type Requests = Arc<dyn Fn(&mut Batch) -> bool + Send + Sync>;

#[derive(Clone)]
pub struct Load {
    pub connections: usize,
    pub pipeline: usize,
    pub requests: Requests,
    /// Otherwise a nil counts as an error, so that a broken cache cannot look fast.
    pub expects_nil: bool,
}

impl Load {
    pub async fn run(&self, address: SocketAddr, length: Duration, of: Processes) -> Sample {
        let load = self.clone();
        let thread = tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(load.run_here(address, length, of))
        });
        thread.await.unwrap()
    }

    async fn run_here(self, address: SocketAddr, length: Duration, of: Processes) -> Sample {
        let mut sockets = Vec::new();
        for _ in 0..self.connections {
            let socket = TcpStream::connect(address).await.expect("the contestant listens");
            socket.set_nodelay(true).unwrap();
            sockets.push(socket);
        }
        let meter = Meter::start(of);
        let until = Instant::now() + length;
        let clients: JoinSet<_> =
            sockets.into_iter().map(|socket| self.clone().drive(socket, until)).collect();
        let tallies = tokio::time::timeout(length + PATIENCE, clients.join_all()).await;
        meter.stop(tallies.expect("the contestant answers"))
    }

    async fn drive(self, mut socket: TcpStream, until: Instant) -> Tally {
        let (mut tally, mut batch) = (Tally::default(), Batch::default());
        let (mut replies, mut scanner) = (Vec::with_capacity(4096), ReplyScanner::default());
        loop {
            batch.bytes.clear();
            let requests = (0..self.pipeline).take_while(|_| (self.requests)(&mut batch)).count();
            let sent = Instant::now();
            if requests == 0 || sent >= until {
                return tally;
            }
            socket.write_all(&batch.bytes).await.expect("the contestant reads");
            replies.clear();
            let mut scanned = 0;
            while batch.commands > 0 {
                let Some(length) = scanner.scan(&replies[scanned..]).expect("a RESP reply") else {
                    if socket.read_buf(&mut replies).await.unwrap_or(0) == 0 {
                        tally.fail("the connection closed");
                        return tally;
                    }
                    continue;
                };
                let reply = &replies[scanned..scanned + length];
                if reply[0] == b'-' || (reply == b"$-1\r\n" && !self.expects_nil) {
                    tally.fail(String::from_utf8_lossy(reply).trim_end());
                }
                scanned += length;
                batch.commands -= 1;
            }
            tally.record(requests, sent.elapsed());
        }
    }
}
