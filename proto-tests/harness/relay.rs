//! A TCP relay that holds, delays or loses traffic, to force a race into one order.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use memchr::memmem;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::wait::within;

/// A pattern is found even if it spans two reads, up to this length.
const LONGEST_PATTERN: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToServer,
    ToClient,
}

#[derive(Clone, Default)]
struct Gate {
    reached: CancellationToken,
    released: CancellationToken,
    cut: CancellationToken,
}

impl Gate {
    async fn pass(&self) -> Option<()> {
        self.reached.cancel();
        self.released.cancelled().await;
        (!self.cut.is_cancelled()).then_some(())
    }
}

/// Stops one direction of the first connection that matches. Dropping it releases the traffic.
pub struct Hold(Gate);

impl Hold {
    /// Waits until traffic is being held.
    pub async fn reached(&self) {
        within("the relay to hold traffic", self.0.reached.cancelled()).await;
    }

    pub fn is_reached(&self) -> bool {
        self.0.reached.is_cancelled()
    }

    pub fn release(self) {}

    /// Loses the held bytes and closes their connection.
    pub fn cut(self) {
        self.0.cut.cancel();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.released.cancel();
    }
}

/// How often a pattern has arrived at the relay.
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

struct Trap {
    direction: Direction,
    pattern: Vec<u8>,
    holds_the_reply: bool,
    gate: Gate,
}

#[derive(Default)]
struct Rules {
    target: Option<SocketAddr>,
    traps: Vec<Trap>,
    counters: Vec<(Direction, Vec<u8>, Weak<AtomicUsize>)>,
    pause: Option<Gate>,
    delay: Duration,
    refusing: bool,
    connections: CancellationToken,
}

pub struct Relay {
    address: SocketAddr,
    rules: Arc<Mutex<Rules>>,
    _acceptor: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let rules = Arc::new(Mutex::new(Rules { target: Some(target), ..Rules::default() }));
        Self {
            address,
            _acceptor: AbortOnDropHandle::new(tokio::spawn(accept(listener, rules.clone()))),
            rules,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Holds from the next `pattern` on. The bytes before it pass.
    pub fn hold(&self, direction: Direction, pattern: impl AsRef<[u8]>) -> Hold {
        self.trap(direction, pattern.as_ref(), false)
    }

    /// Lets the next request with `pattern` through, and holds what its connection sends back from then on.
    pub fn hold_reply_to(&self, pattern: impl AsRef<[u8]>) -> Hold {
        self.trap(Direction::ToServer, pattern.as_ref(), true)
    }

    /// Holds the proxy's next call of a script, such as `fill`.
    pub fn hold_script(&self, name: &str) -> Hold {
        self.hold(Direction::ToServer, format!("\r\n{name}\r\n"))
    }

    /// Holds everything on every connection, old or new.
    pub fn pause(&self) -> Hold {
        Hold(self.rules.lock().pause.insert(Gate::default()).clone())
    }

    fn trap(&self, direction: Direction, pattern: &[u8], holds_the_reply: bool) -> Hold {
        assert!((1..=LONGEST_PATTERN).contains(&pattern.len()));
        let gate = Gate::default();
        self.rules.lock().traps.push(Trap {
            direction,
            pattern: pattern.into(),
            holds_the_reply,
            gate: gate.clone(),
        });
        Hold(gate)
    }

    /// Counts `pattern` from now on.
    pub fn count(&self, direction: Direction, pattern: impl AsRef<[u8]>) -> Counter {
        let count = Arc::default();
        self.rules.lock().counters.push((
            direction,
            pattern.as_ref().into(),
            Arc::downgrade(&count),
        ));
        Counter(count)
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        std::mem::take(&mut self.rules.lock().connections).cancel();
    }

    /// Whether to close new connections at once.
    pub fn refuse(&self, refusing: bool) {
        self.rules.lock().refusing = refusing;
    }

    /// Closes every open connection, and sends new ones to `target`.
    pub fn redirect(&self, target: SocketAddr) {
        self.retarget(target);
        self.cut();
    }

    /// Sends new connections to `target`, and leaves the open ones alone.
    pub fn retarget(&self, target: SocketAddr) {
        self.rules.lock().target = Some(target);
    }

    /// Adds latency in each direction.
    pub fn delay(&self, delay: Duration) {
        self.rules.lock().delay = delay;
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
    }
}

async fn accept(listener: TcpListener, rules: Arc<Mutex<Rules>>) {
    while let Ok((client, _)) = listener.accept().await {
        let current = rules.lock();
        if let Some(target) = current.target.filter(|_| !current.refusing) {
            let connection = Connection { rules: rules.clone(), reply_gate: Mutex::default() };
            tokio::spawn(
                current
                    .connections
                    .clone()
                    .run_until_cancelled_owned(connection.run(client, target)),
            );
        }
    }
}

struct Connection {
    rules: Arc<Mutex<Rules>>,
    reply_gate: Mutex<Option<Gate>>,
}

/// One read, behind the last bytes of the reads before it.
struct Chunk {
    window: Vec<u8>,
    start: usize,
    due: Instant,
}

impl Chunk {
    /// Where `pattern` starts, for each match that ends after `from`.
    fn matches(&self, pattern: &[u8], from: usize) -> impl Iterator<Item = usize> {
        memmem::find_iter(&self.window, pattern).filter(move |at| at + pattern.len() > from)
    }
}

impl Connection {
    async fn run(self, client: TcpStream, target: SocketAddr) -> Option<()> {
        let server = TcpStream::connect(target).await.ok()?;
        client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
        let ((from_client, to_client), (from_server, to_server)) =
            (client.into_split(), server.into_split());
        tokio::select! {
            end = self.pump(Direction::ToServer, from_client, to_server) => end,
            end = self.pump(Direction::ToClient, from_server, to_client) => end,
        }
    }

    /// Reads apart from writing, so that a delay adds latency without limiting throughput.
    async fn pump(
        &self,
        direction: Direction,
        from: OwnedReadHalf,
        mut to: OwnedWriteHalf,
    ) -> Option<()> {
        let (sender, mut chunks) = mpsc::channel(256);
        let _reader = AbortOnDropHandle::new(tokio::spawn(read_chunks(
            direction,
            from,
            sender,
            self.rules.clone(),
        )));
        loop {
            self.forward(direction, chunks.recv().await?, &mut to).await?;
        }
    }

    async fn forward(
        &self,
        direction: Direction,
        chunk: Chunk,
        to: &mut OwnedWriteHalf,
    ) -> Option<()> {
        if chunk.due > Instant::now() {
            tokio::time::sleep_until(chunk.due).await;
        }
        let pause = self.rules.lock().pause.clone();
        let reply_gate =
            if direction == Direction::ToClient { self.reply_gate.lock().take() } else { None };
        for gate in pause.into_iter().chain(reply_gate) {
            gate.pass().await?;
        }
        let mut sent = chunk.start;
        while let Some((at, trap)) = self.spring_trap(direction, &chunk, sent) {
            if trap.holds_the_reply {
                *self.reply_gate.lock() = Some(trap.gate);
                continue;
            }
            to.write_all(&chunk.window[sent..at]).await.ok()?;
            sent = at;
            trap.gate.pass().await?;
        }
        to.write_all(&chunk.window[sent..]).await.ok()
    }

    /// Takes the trap that matches earliest in the unsent part of `chunk`.
    fn spring_trap(
        &self,
        direction: Direction,
        chunk: &Chunk,
        sent: usize,
    ) -> Option<(usize, Trap)> {
        let traps = &mut self.rules.lock().traps;
        traps.retain(|trap| !trap.gate.released.is_cancelled());
        let candidates = traps.iter().enumerate().filter(|(_, trap)| trap.direction == direction);
        let (at, index) = candidates
            .filter_map(|(i, trap)| Some((chunk.matches(&trap.pattern, sent).next()?, i)))
            .min()?;
        Some((at.max(sent), traps.remove(index)))
    }
}

async fn read_chunks(
    direction: Direction,
    mut from: OwnedReadHalf,
    to: mpsc::Sender<Chunk>,
    rules: Arc<Mutex<Rules>>,
) {
    let (mut buffer, mut tail) = (vec![0; 64 * 1024], Vec::new());
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        let window = [&tail, &buffer[..length]].concat();
        let chunk = Chunk { window, start: tail.len(), due: Instant::now() + rules.lock().delay };
        tail = chunk.window[chunk.window.len().saturating_sub(LONGEST_PATTERN)..].to_vec();
        for (_, pattern, count) in
            rules.lock().counters.iter().filter(|counter| counter.0 == direction)
        {
            if let Some(count) = count.upgrade() {
                count.fetch_add(chunk.matches(pattern, chunk.start).count(), Ordering::SeqCst);
            }
        }
        if to.send(chunk).await.is_err() {
            return;
        }
    }
}
