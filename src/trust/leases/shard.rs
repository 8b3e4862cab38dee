//! This proxy's lease on one shard, and its waits for the others' leases there.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::future::join_all;
use tokio::sync::Notify;

use super::acks::{self, Acks, NAME, OpenRequest};
use super::clock::{self, SharedTime};
use super::roster::{self, Action, VIEW_LIFE, View};
use crate::config::LocalCacheConfig;
use crate::redis::{Pause, RedisError};
use crate::sabotage;
use crate::store::shards::Shard;
use crate::trust::barrier::Barrier;

/// After this long without an ack, a writer asks when the holder's lease ends.
const ACK_PATIENCE: Duration = Duration::from_millis(3);
/// Renewals go on for this many after the last use, so that an occasional reader has a lease too.
const IDLE_RENEWALS: u32 = 300;
/// A proxy of the first release asks for no acks, and writes as soon as it has reconnected.
const OLDER_RETURNS_WITHIN: Duration = Duration::from_secs(30);

static OLDER_MAY_RETURN_UNTIL: SharedTime = SharedTime::new(Duration::ZERO);

pub struct ShardLeases {
    shard: Shard,
    barrier: Arc<Barrier>,
    acks: Arc<Acks>,
    length: Duration,
    /// The lease of a proxy of the first release, which sends no acks.
    older_length: Duration,
    own_lease_end: SharedTime,
    view: ArcSwapOption<View>,
    /// Until then the roster may lack a holder. A restored or promoted Redis comes with a new
    /// connection, and a Redis whose clock jumps ahead ends leases early.
    unsure_until: SharedTime,
    reading: AtomicBool,
    writing: AtomicBool,
    in_use: Notify,
    has_resigned: AtomicBool,
}

/// When a lease ends, as known before some entries were looked up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseEnd(Duration);

impl LeaseEnd {
    pub const NO_LEASE: Self = Self(Duration::ZERO);

    #[inline]
    pub fn is_ahead(self) -> bool {
        clock::now() < self.0
    }
}

/// Proxies that trust the same maps have the same `read_lease`, or the default or none.
pub fn longest_lease(config: &LocalCacheConfig) -> Duration {
    config.read_lease.max(VIEW_LIFE)
}

impl ShardLeases {
    /// `connected` is when this proxy began to listen to the shard, by `clock::now`.
    pub fn new(
        shard: Shard,
        barrier: Arc<Barrier>,
        acks: Arc<Acks>,
        connected: Duration,
        config: &LocalCacheConfig,
    ) -> Self {
        Self {
            shard,
            barrier,
            acks,
            length: config.read_lease,
            older_length: config.older_read_lease,
            own_lease_end: SharedTime::default(),
            view: ArcSwapOption::empty(),
            unsure_until: SharedTime::new(connected + longest_lease(config)),
            reading: AtomicBool::new(false),
            // So that the roster is there before the first write.
            writing: AtomicBool::new(true),
            in_use: Notify::new(),
            has_resigned: AtomicBool::new(false),
        }
    }

    /// Asking is what keeps the lease renewed.
    #[inline]
    pub fn own_lease(&self) -> LeaseEnd {
        if !self.length.is_zero() {
            self.note_use(&self.reading);
        }
        self.last_lease()
    }

    #[inline]
    pub fn last_lease(&self) -> LeaseEnd {
        LeaseEnd(self.own_lease_end.get())
    }

    /// For how long a proxy of the first release may go on answering with a key that was dropped.
    pub fn older_lease(&self) -> Duration {
        if self.older_length.is_zero() {
            return Duration::ZERO;
        }
        self.note_use(&self.writing);
        match self.valid_view(clock::now()) {
            Some(view) if !view.has_older_proxies => Duration::ZERO,
            _ => self.older_length,
        }
    }

    #[inline]
    fn note_use(&self, kind: &AtomicBool) {
        if !kind.load(Relaxed) {
            kind.store(true, Relaxed);
            self.in_use.notify_one();
        }
    }

    /// Keeps the lease while clients read, and the view while they write. A paused Redis would hold
    /// up the connection.
    pub async fn keep_up(&self, pause: &Pause) -> Infallible {
        let (mut renewals_left, mut looks_left) = (0u32, 0u32);
        loop {
            let refill = |used: &AtomicBool, left: u32| match used.swap(false, Relaxed) {
                true => IDLE_RENEWALS,
                false => left.saturating_sub(1),
            };
            renewals_left = refill(&self.reading, renewals_left);
            looks_left = refill(&self.writing, looks_left);
            if renewals_left == 0 && looks_left == 0 {
                self.in_use.notified().await;
                continue;
            }
            let period = if renewals_left == 0 { VIEW_LIFE } else { self.length.min(VIEW_LIFE) };
            let next = clock::now() + period / 3;
            if !pause.is_on() && !self.has_resigned.load(SeqCst) {
                // Nothing is lost by a failure but the lease, and the next round tries again.
                let _ = match renewals_left {
                    0 => self.look().await.map(drop),
                    _ => self.renew().await,
                };
            }
            clock::sleep_until(next).await;
        }
    }

    async fn renew(&self) -> Result<(), RedisError> {
        let view = self.consult(Action::Renew, "").await?;
        let earliest = self.unsure_until.get().max(OLDER_MAY_RETURN_UNTIL.get());
        let is_granted = view.grants_lease && view.asked >= earliest;
        let mut end = Duration::ZERO;
        // A writer that sees no ack waits for the lease that the roster had then, and not for this
        // one. So its drop must have been applied before this one starts.
        if is_granted && (!sabotage::holds("lease-ping") || self.barrier.pass().await) {
            end = view.asked + clock::safe_part(self.length);
        }
        self.own_lease_end.set(end);
        if self.has_resigned.load(SeqCst) {
            self.give_up_own_lease();
        }
        Ok(())
    }

    /// Spares writers the wait for a proxy that is about to stop.
    pub async fn resign(&self) {
        self.has_resigned.store(true, SeqCst);
        self.give_up_own_lease();
        let _ = self.consult(Action::Resign, "").await;
    }

    pub fn give_up_own_lease(&self) {
        self.own_lease_end.set(Duration::ZERO);
    }

    async fn look(&self) -> Result<Arc<View>, RedisError> {
        self.consult(Action::Look, "").await
    }

    async fn consult(&self, action: Action, ack_request: &str) -> Result<Arc<View>, RedisError> {
        let view = roster::consult(&self.shard, action, &NAME, self.length, ack_request).await?;
        let view = Arc::new(view);
        if view.has_older_proxies && sabotage::holds("lease-older") {
            OLDER_MAY_RETURN_UNTIL.set(view.answered + OLDER_RETURNS_WITHIN);
        }
        if self.view.load().as_ref().is_some_and(|last| view.has_jumped_since(last)) {
            self.unsure_until.set(view.answered + self.length.max(VIEW_LIFE));
        }
        self.view.store(Some(view.clone()));
        Ok(view)
    }

    fn valid_view(&self, at: Duration) -> Option<Arc<View>> {
        self.view.load_full().filter(|view| view.is_valid_at(at))
    }

    /// Returns once no other proxy can answer with what was dropped on this shard before the call.
    async fn wait_for_holders(&self, asked: Asked) {
        let dropped_by = clock::now();
        let known = match asked {
            Asked::Nobody(view) => view.is_valid_at(dropped_by).then_some((view, None)),
            Asked::Holders(request) => self.valid_view(dropped_by).map(|v| (v, Some(request))),
            Asked::NotYet => {
                self.valid_view(dropped_by).filter(|view| view.others.is_empty()).map(|v| (v, None))
            }
        };
        let waited = async {
            let (view, request) = match known {
                Some(known) => known,
                None => {
                    let number = acks::new_number();
                    let request = self.acks.expect(number);
                    (self.consult(Action::Look, &acks::request_text(number)).await?, Some(request))
                }
            };
            let incomplete_until = match request.filter(|_| sabotage::holds("lease-acks")) {
                Some(request) => self.wait_for_acks(&view, request).await?,
                None => view.incomplete_until,
            };
            Ok::<_, RedisError>(incomplete_until.max(self.unsure_until.get()))
        };
        let acknowledged = async {
            match waited.await {
                Ok(_) if !sabotage::holds("lease-lost-roster") => {}
                Ok(incomplete_until) => clock::sleep_until(incomplete_until).await,
                Err(_) => std::future::pending().await,
            }
        };
        // Whatever Redis does, every lease from before the drop is over by then.
        tokio::select! {
            biased;
            () = acknowledged => {}
            () = clock::sleep_until(dropped_by + self.length.max(VIEW_LIFE)) => {}
        }
        clock::sleep_until(dropped_by + self.older_lease()).await;
    }

    /// Returns until when the roster may have lacked a holder.
    async fn wait_for_acks(
        &self,
        view: &View,
        mut request: OpenRequest,
    ) -> Result<Duration, RedisError> {
        let all_acks = async {
            for (name, _) in &view.others {
                request.acknowledged_by(name).await;
            }
        };
        let second_look = async {
            tokio::time::sleep(ACK_PATIENCE).await;
            self.look().await
        };
        let later = tokio::select! {
            biased;
            () = all_acks => return Ok(view.incomplete_until),
            later = second_look => later?,
        };
        for (name, lease_end) in &later.others {
            tokio::select! {
                biased;
                () = request.acknowledged_by(name) => {}
                () = clock::sleep_until(*lease_end) => {}
            }
        }
        Ok(view.incomplete_until.max(later.incomplete_until))
    }
}

/// Whom a script that drops keys asks for acks, on one shard.
enum Asked {
    /// By this view there is no other holder.
    Nobody(Arc<View>),
    Holders(OpenRequest),
    /// The drops were made with no request.
    NotYet,
}

/// Made before a script drops keys, and awaited after it.
#[derive(Default)]
pub struct AckRequest {
    text: String,
    shards: Vec<(Arc<ShardLeases>, Asked)>,
}

impl AckRequest {
    pub fn new(shards: impl Iterator<Item = Arc<ShardLeases>>) -> Self {
        let (mut request, number, now) = (Self::default(), acks::new_number(), clock::now());
        for leases in shards {
            leases.note_use(&leases.writing);
            let asked = match leases.valid_view(now).filter(|view| view.others.is_empty()) {
                Some(view) => Asked::Nobody(view),
                None => {
                    request.text = acks::request_text(number);
                    Asked::Holders(leases.acks.expect(number))
                }
            };
            request.shards.push((leases, asked));
        }
        request
    }

    /// For drops that have been made already.
    pub fn afterwards(shards: impl Iterator<Item = Arc<ShardLeases>>) -> Self {
        Self { text: String::new(), shards: shards.map(|leases| (leases, Asked::NotYet)).collect() }
    }

    /// What the script is to publish after its drops. Empty if nobody needs to be asked.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Returns once no other proxy can answer with what the script dropped.
    pub async fn wait(self) {
        let wait =
            async |(leases, asked): (Arc<ShardLeases>, _)| leases.wait_for_holders(asked).await;
        join_all(self.shards.into_iter().map(wait).collect::<Vec<_>>()).await;
    }
}
