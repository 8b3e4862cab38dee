//! Requests for acks, and the acks themselves.
//!
//! A request follows its drops down the connection that carries them, so whoever receives it has
//! applied those. It is `R`, the asking proxy's name and a number. Each other proxy publishes `A`, its
//! own name and that number on the asking proxy's channel.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::resp::{self, parse_integer};
use crate::store::{Names, new_token};

/// This proxy's name on the roster.
pub static NAME: LazyLock<String> = LazyLock::new(new_token);
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

/// The names of the proxies that have acknowledged one request.
type Received = Vec<Bytes>;

/// The open requests on one shard. Each has a task that waits for it, which bounds them.
#[derive(Default)]
pub struct Acks(Mutex<HashMap<u64, watch::Sender<Received>>>);

pub struct OpenRequest {
    acks: Arc<Acks>,
    number: u64,
    received: watch::Receiver<Received>,
}

/// The channels of one shard on which acks travel.
pub struct AckChannel(String);

pub fn new_number() -> u64 {
    NEXT_NUMBER.fetch_add(1, Relaxed)
}

pub fn request_text(number: u64) -> String {
    format!("R{}{number}", *NAME)
}

impl AckChannel {
    pub fn new(names: &Names) -> Self {
        Self(format!("{}:acks:", names.channel))
    }

    pub fn own(&self) -> String {
        format!("{}{}", self.0, *NAME)
    }

    /// The command that answers a request, less its `R`. `None` for this proxy's own.
    pub fn answer(&self, request: &[u8]) -> Option<Vec<u8>> {
        let (asker, number) = request.split_at_checked(NAME.len())?;
        let channel = [self.0.as_bytes(), asker].concat();
        let ack = [b"A", NAME.as_bytes(), number].concat();
        (asker != NAME.as_bytes()).then(|| resp::command(&[&b"PUBLISH"[..], &channel, &ack]))
    }
}

impl Acks {
    /// Call before the request is sent, since an ack may overtake the reply.
    pub(super) fn expect(self: &Arc<Self>, number: u64) -> OpenRequest {
        let (sender, received) = watch::channel(Vec::new());
        self.0.lock().insert(number, sender);
        OpenRequest { acks: self.clone(), number, received }
    }

    /// Takes an ack, less its `A`.
    pub fn receive(&self, ack: &[u8]) {
        let Some((name, number)) = ack.split_at_checked(NAME.len()) else { return };
        let number = parse_integer(number).and_then(|number| u64::try_from(number).ok());
        if let Some(request) = number.and_then(|number| self.0.lock().get(&number).cloned()) {
            request.send_modify(|received| received.push(Bytes::copy_from_slice(name)));
        }
    }
}

impl OpenRequest {
    pub async fn acknowledged_by(&mut self, name: &Bytes) {
        // The sender lives as long as this does.
        let _ = self.received.wait_for(|received| received.contains(name)).await;
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.acks.0.lock().remove(&self.number);
    }
}
