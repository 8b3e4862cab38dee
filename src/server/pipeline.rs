//! Executes a run of a client's commands, and writes their replies. These are the hot paths; a
//! command that fits in no run goes to `commands` by itself.

use super::commands::aside;
use super::connection::{ClientSocket, Hangup, Relay, Session};
use super::forward::{Forwarded, ReadReplies};
use super::replies::write_reply;
use super::run::Run;
use super::shared::Shared;
use super::window::Window;
use crate::redis::{Part, RedisError};

/// Output is sent between runs once there is this much.
const FLUSH_SIZE: usize = 256 * 1024;

/// Waits for a slow reader or a blocking command, and returns whether there was one.
pub async fn make_room(
    session: &Session,
    relay: &mut Relay,
    window: &Window,
) -> Result<bool, Hangup> {
    let has_room = |relay: &Relay| {
        relay.socket.unsent() < window.max_unread_bytes() && relay.redis.can_take_command()
    };
    let must_wait = !has_room(relay);
    if must_wait || relay.socket.unsent() >= FLUSH_SIZE {
        relay.wait_until(session, has_room).await?;
    }
    Ok(must_wait)
}

/// Returns how many of the run's commands it has answered. The others are to be gathered again,
/// but after 0 the first must run by itself.
pub async fn execute(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    window: &mut Window,
    run: Run<'_>,
) -> Result<usize, Hangup> {
    if run.len() == 0 {
        return Ok(0);
    }
    relay.drain(session).await?;
    relay.redis.close_if_only_greeted(&session.login, &shared.engine.backends.endpoint.own_login);
    if !run.asides.is_empty() {
        return Ok(Box::pin(run_asides(shared, session, relay, window, &run)).await);
    }
    if !run.writes.is_empty() {
        return Ok(Box::pin(write_rows(shared, session, &mut relay.socket, window, run)).await);
    }
    let mut forwarded = None;
    if run.forwards > 0 {
        let login = &session.login;
        match Forwarded::send(&shared.connections, &mut relay.redis, login, window, &run).await {
            Ok(sent) if run.forwards == run.len() => {
                return relay_replies(shared, session, relay, window, &run, sent).await;
            }
            Ok(sent) => forwarded = Some(Ok(sent)),
            // The login no longer works, but a connection that has it already stays valid.
            Err(RedisError::Refused(_)) if relay.redis.dedicated().is_some() => {
                relay.redis.pin();
                return Ok(0);
            }
            Err(RedisError::Refused(_)) => return Err(Hangup),
            Err(error) => forwarded = Some(Err(error.unsent())),
        }
    }
    Ok(read(shared, session, &mut relay.socket, window, &run, forwarded).await)
}

async fn run_asides(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    window: &mut Window,
    run: &Run<'_>,
) -> usize {
    let redis = &mut relay.redis;
    let replies = aside::run_pipeline(shared, session, redis, run.policy, &run.asides).await;
    for reply in &replies {
        relay.socket.write(reply);
    }
    window.adjust(replies.len(), replies.iter().map(|reply| reply.len()).sum());
    replies.len()
}

async fn write_rows(
    shared: &Shared,
    session: &Session,
    socket: &mut ClientSocket,
    window: &mut Window,
    run: Run<'_>,
) -> usize {
    let count = run.len();
    let schema = run.policy.keys.schema.clone();
    let outcomes = shared.engine.write(schema, run.writes, session.protocol()).await;
    let mut out = socket.writer(session.protocol());
    let before = out.written();
    for outcome in outcomes {
        write_reply(&outcome.into_only_reply(), &mut out);
    }
    window.adjust(count, out.written() - before);
    count
}

/// Reads the run's mapped keys while Redis answers its plain reads, if it has any. An error in
/// `forwarded` is the reply to each of those.
async fn read(
    shared: &Shared,
    session: &Session,
    socket: &mut ClientSocket,
    window: &mut Window,
    run: &Run<'_>,
    forwarded: Option<Result<Forwarded, String>>,
) -> usize {
    let read_mapped = async {
        if run.wanted.is_empty() {
            return Vec::new();
        }
        shared.engine.read(&run.wanted, &run.groups, run.policy.lease, &session.misses).await
    };
    let read_plain = async {
        let Some(sent) = forwarded else { return Ok(ReadReplies::default()) };
        let replies = sent?.into_read_replies(&shared.connections, &session.login).await;
        replies.map_err(|error| error.lost())
    };
    let (found, plain) = tokio::join!(read_mapped, read_plain);
    // Reads that find no room are simply run again, so the answer must end with the last reply
    // that was kept.
    let room = match &plain {
        Ok(plain) if plain.is_cut_short => plain.bytes.len() - 1,
        _ => window.part_bytes(),
    };
    let plain = plain.as_ref().map(|plain| &plain.bytes[..]).map_err(String::as_str);
    socket.output().reserve(run.len() * 128);
    let mut out = socket.writer(session.protocol());
    let before = out.written();
    let answered = run.answer(&found, plain, &mut out, before + room);
    window.adjust(answered, out.written() - before);
    answered
}

/// Passes on the replies to a run of plain commands as fast as the client reads them. Once they
/// fill a part, trailing reads are left to be run again, so that Redis need not hold their replies
/// either.
async fn relay_replies(
    shared: &Shared,
    session: &Session,
    relay: &mut Relay,
    window: &mut Window,
    run: &Run<'_>,
    Forwarded { first, borrowed }: Forwarded,
) -> Result<usize, Hangup> {
    let mut next = first.await;
    let mut answered = 0;
    loop {
        let Part { replies, count, rest } = match next {
            Ok(part) => part,
            Err(error) => {
                for _ in answered..run.len() {
                    relay.socket.writer(session.protocol()).error(&error.lost());
                }
                return Ok(run.len());
            }
        };
        answered += count;
        window.adjust(count, replies.len());
        relay.socket.write(&replies);
        drop(replies);
        let Some(rest) = rest else {
            borrowed.give_back(&shared.connections, &session.login);
            return Ok(run.len());
        };
        if run.only_reads_from(answered) {
            return Ok(answered);
        }
        make_room(session, relay, window).await?;
        next = rest.await;
    }
}
