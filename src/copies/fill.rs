//! A reader's two scripts, `acquire` and `fill`.

use std::time::Duration;

use super::scripts::{ACQUIRE, FILL, GIVE_BACK};
use crate::mapping::map::Key;
use crate::mapping::ops::Value;
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::store::encoding::{Copy, CopyShape, decode_copy, push_copies, push_shapes};
use crate::store::shards::Shard;
use crate::store::{new_token, split_into_calls};
use crate::trust::epoch::Epoch;

// What lua/acquire.lua answers in place of a copy's life.
const GRANTED: i64 = -1;
const LOADING: i64 = -2;

pub enum Acquired {
    /// The value, or the row's absence, and the life that the copy has left.
    Copy(Option<Value>, Duration),
    Granted(Token),
    /// Another reader holds this token. A SELECT sent from now on may use it too.
    Loading(Token),
    Busy,
}

#[derive(Clone, Copy)]
pub struct Token {
    text: [u8; 16],
    /// Redis's time before the load.
    seen_at_ms: i64,
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

/// Fails if Redis is out of reach or in another epoch.
pub async fn acquire(epoch: &Epoch, keys: &[&Key]) -> Result<Vec<Acquired>, RedisError> {
    let acquire = |shard, keys| acquire_on(shard, epoch, keys);
    epoch.links.shards.scatter(keys.to_vec(), |key| &key.name, acquire).await
}

async fn acquire_on(
    shard: &Shard,
    epoch: &Epoch,
    keys: Vec<&Key>,
) -> Result<Vec<Acquired>, RedisError> {
    let granted = new_token();
    let mut call = shard.call(&ACQUIRE);
    call.keys(keys.iter().map(|key| &key.name));
    call.argument("epoch", &epoch.id).argument("token", &granted);
    push_shapes(&mut call, keys.iter().map(|key| CopyShape::of(&key.map)));
    let answers = decode(&shard.run(&call).await?, &keys, granted.as_bytes());
    answers.ok_or_else(|| RedisError::unavailable("the epoch has ended"))
}

fn decode(reply: &Frame, keys: &[&Key], granted: &[u8]) -> Option<Vec<Acquired>> {
    let mut items = reply.items().iter();
    let seen_at_ms = items.next()?.integer()?;
    let token = |text: &[u8]| Some(Token { text: text.try_into().ok()?, seen_at_ms });
    let decode = |key: &&Key| {
        Some(match items.next()?.integer()? {
            life @ 0.. => {
                Acquired::Copy(decode_copy(key, items.next()?), Duration::from_millis(life as u64))
            }
            GRANTED => Acquired::Granted(token(granted)?),
            LOADING => Acquired::Loading(token(items.next()?.bytes()?)?),
            _ => Acquired::Busy,
        })
    };
    keys.iter().map(decode).collect()
}

pub struct Filling<'a> {
    pub key: &'a Key,
    pub token: Token,
    /// The value and its life. `None` gives the token back.
    pub copy: Option<(Option<&'a Value>, Duration)>,
}

impl Filling<'_> {
    fn size(&self) -> usize {
        self.copy.and_then(|(value, _)| value).map_or(0, Value::size)
    }
}

/// Returns whether each was stored. The keys are distinct.
pub async fn fill(epoch: &Epoch, fillings: &[Filling<'_>]) -> Vec<bool> {
    let mut stored = Vec::with_capacity(fillings.len());
    for call in split_into_calls(fillings.iter().map(Filling::size)) {
        let fill = |shard, fillings| fill_on(shard, epoch, fillings);
        let part = fillings[call].iter().collect();
        match epoch.links.shards.scatter(part, |filling| &filling.key.name, fill).await {
            Ok(verdicts) => stored.extend(verdicts),
            Err(_) => break,
        }
    }
    stored.resize(fillings.len(), false);
    stored
}

async fn fill_on(
    shard: &Shard,
    epoch: &Epoch,
    fillings: Vec<&Filling<'_>>,
) -> Result<Vec<bool>, RedisError> {
    let call = |script, stores: bool| {
        let mut call = shard.call(script);
        let tokens: Vec<_> = fillings.iter().flat_map(|filling| filling.token.text).collect();
        call.argument("epoch", &epoch.id).argument("tokens", tokens);
        let copies = fillings.iter().map(|Filling { key, token, copy }| {
            let copy = copy.filter(|_| stores).map(|(value, life)| Copy {
                value,
                deadline_ms: token.seen_at_ms + life.as_millis() as i64,
            });
            (*key, copy)
        });
        push_copies(&mut call, copies.collect());
        call
    };
    let refused = match shard.run(&call(&FILL, true)).await {
        Err(error) if error.has_code(&["OOM"]) => shard.run(&call(&GIVE_BACK, false)).await,
        result => result,
    }?;
    let Frame::Array(refused) = refused else {
        return Err(RedisError::unavailable("an odd reply to the fill script"));
    };
    let mut stored = vec![true; fillings.len()];
    for position in refused.iter().filter_map(Frame::integer) {
        if let Some(stored) = stored.get_mut((position as usize).wrapping_sub(1)) {
            *stored = false;
        }
    }
    Ok(stored)
}
