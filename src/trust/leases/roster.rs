//! The list of the proxies that may be answering from memory. lua/roster.lua keeps it.

use std::time::Duration;

use bytes::Bytes;

use super::clock;
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::sabotage;
use crate::store::shards::Shard;
use crate::trust::scripts::ROSTER;

/// How long a view of the roster may be relied on. A proxy that joins gets no lease for as long, so
/// every holder is in every valid view.
pub const VIEW_LIFE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub enum Action {
    Look,
    Renew,
    Resign,
}

/// The roster at one instant. Times are by `clock::now`.
pub struct View {
    pub asked: Duration,
    pub answered: Duration,
    /// By Redis's own clock.
    redis_time: Duration,
    /// The other proxies on it, and when each one's lease ends at the latest.
    pub others: Vec<(Bytes, Duration)>,
    /// Until then a proxy may hold a lease from a roster that Redis has lost.
    pub incomplete_until: Duration,
    /// Whether this proxy has been on it long enough to hold a lease.
    pub grants_lease: bool,
    /// Whether a proxy of the first release is connected. It asks for no acks, so nobody gets a lease.
    pub has_older_proxies: bool,
}

impl View {
    pub fn is_valid_at(&self, time: Duration) -> bool {
        time < self.asked + clock::safe_part(VIEW_LIFE) || !sabotage::holds("lease-view")
    }

    /// Whether Redis's clock has gained more on this one than the margin of a lease allows for.
    pub fn has_jumped_since(&self, earlier: &Self) -> bool {
        let at_most = self.answered.saturating_sub(earlier.asked);
        let margin = VIEW_LIFE - clock::safe_part(VIEW_LIFE);
        self.redis_time.saturating_sub(earlier.redis_time) > at_most + margin
    }
}

/// `ack_request` is published if it is not empty.
pub async fn consult(
    shard: &Shard,
    action: Action,
    name: &str,
    lease: Duration,
    ack_request: &str,
) -> Result<View, RedisError> {
    let action = match action {
        Action::Look => "look",
        Action::Renew => "renew",
        Action::Resign => "resign",
    };
    let mut call = shard.call(&ROSTER);
    call.argument("action", action).argument("name", name).argument("ack_request", ack_request);
    call.argument("lease_ms", lease).argument("view_ms", VIEW_LIFE);
    let asked = clock::now();
    let reply = shard.run(&call).await?;
    parse(&reply, asked).ok_or_else(|| RedisError::unavailable("an odd reply to the roster script"))
}

fn parse(reply: &Frame, asked: Duration) -> Option<View> {
    let answered = clock::now();
    let in_ms = |left: &Frame| match u64::try_from(left.integer()?) {
        Ok(0) | Err(_) => Some(Duration::ZERO),
        Ok(ms) => Some(answered + Duration::from_millis(ms)),
    };
    let [now, granted, has_older, incomplete_for, others] = reply.items() else { return None };
    let other = |pair: &[Frame]| Some((pair[0].bytes()?.clone(), in_ms(&pair[1])?));
    Some(View {
        asked,
        answered,
        redis_time: Duration::from_millis(now.integer()?.unsigned_abs()),
        others: others.items().chunks_exact(2).map(other).collect::<Option<_>>()?,
        incomplete_until: in_ms(incomplete_for)?,
        grants_lease: granted.integer() == Some(1),
        has_older_proxies: has_older.integer() == Some(1),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(asked_ms: u64, answered_ms: u64, redis_ms: u64) -> View {
        View {
            asked: Duration::from_millis(asked_ms),
            answered: Duration::from_millis(answered_ms),
            redis_time: Duration::from_millis(redis_ms),
            others: Vec::new(),
            incomplete_until: Duration::ZERO,
            grants_lease: true,
            has_older_proxies: false,
        }
    }

    #[test]
    fn a_jump_of_the_clock_is_told_from_a_slow_reply() {
        let first = view(0, 1, 9000);
        assert!(!view(33, 34, 9033).has_jumped_since(&first));
        assert!(!view(33, 500, 9499).has_jumped_since(&first));
        assert!(!view(33, 34, 8000).has_jumped_since(&first));
        assert!(view(33, 34, 9050).has_jumped_since(&first));
    }
}
