//! A reader's two scripts, `acquire` and `fill`, in batches.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::entry::Entry;
use super::links::Links;
use super::scripts::{ACQUIRE, Copy, FILL, GIVE_BACK, MAX_KEYS, new_token, push_copy};
use super::shards::Shard;
use crate::batch::Work;
use crate::mapping::map::{Key, Layout};
use crate::mapping::ops::Value;
use crate::redis::{RedisError, Script};
use crate::resp::Frame;
use crate::sabotage;

#[derive(Clone)]
pub struct Channel {
    pub links: Arc<Links>,
    pub epoch: String,
}

#[derive(Clone)]
pub enum Acquired {
    /// The value, or the row's absence, and the life that the copy has left.
    Copy(Option<Value>, Duration),
    Granted(Token),
    /// Another reader holds this token. A SELECT sent from now on may use it too.
    Loading(Token),
    Busy,
}

#[derive(Clone)]
pub struct Token {
    text: Bytes,
    /// Redis's time before the load.
    seen_at_ms: i64,
}

pub struct Acquire(pub Channel);

impl Work for Acquire {
    type Job = Vec<Key>;
    /// `None` if Redis is out of reach or in another epoch.
    type Output = Option<Vec<Acquired>>;

    const MAX_WEIGHT: usize = MAX_KEYS;
    const MAX_SLOW: usize = 4;

    async fn run(&self, jobs: Vec<Vec<Key>>) -> Vec<Self::Output> {
        let mut places = HashMap::default();
        let mut distinct = Vec::new();
        let place_of = |key| {
            let key: &Key = key;
            *places.entry(&key.name).or_insert_with(|| {
                distinct.push(key);
                distinct.len() - 1
            })
        };
        let places: Vec<_> = jobs.iter().flatten().map(place_of).collect();
        let acquire = |shard, keys| self.acquire(shard, keys);
        let Ok(mut found) = self.0.links.shards.scatter(distinct, |key| &key.name, acquire).await
        else {
            return vec![None; jobs.len()];
        };
        let mut answers = places.into_iter().map(|place| match found[place].clone() {
            // One of those who missed loads it, and the others wait.
            Acquired::Granted(token) if sabotage::holds("shared-load") => {
                std::mem::replace(&mut found[place], Acquired::Loading(token))
            }
            other => other,
        });
        jobs.iter().map(|keys| Some(answers.by_ref().take(keys.len()).collect())).collect()
    }
}

impl Acquire {
    async fn acquire(&self, shard: &Shard, keys: Vec<&Key>) -> Result<Vec<Acquired>, RedisError> {
        let granted = Bytes::from(new_token());
        let shapes: Vec<_> =
            keys.iter().map(|k| if k.map.is_hash() { b'h' } else { b's' }).collect();
        let mut call = shard.call(&ACQUIRE);
        call.arg(&self.0.epoch).arg(&granted).arg(shapes);
        keys.iter().fold(&mut call, |call, key| call.key(&key.name));
        let answers = Self::decode(&shard.run(&call).await?, &keys, &granted);
        answers.ok_or_else(|| RedisError::unavailable("the epoch has ended"))
    }

    fn decode(reply: &Frame, keys: &[&Key], granted: &Bytes) -> Option<Vec<Acquired>> {
        let (now, pairs) =
            reply.items().split_first().filter(|(_, p)| p.len() == keys.len() * 2)?;
        let seen_at_ms = now.integer()?;
        let decode = |(key, pair): (&&Key, &[Frame])| {
            Some(match pair[0].integer()? {
                life @ 0.. => {
                    Acquired::Copy(value(key, &pair[1]), Duration::from_millis(life as u64))
                }
                -1 => Acquired::Granted(Token { text: granted.clone(), seen_at_ms }),
                -2 => Acquired::Loading(Token { text: pair[1].bytes()?.clone(), seen_at_ms }),
                _ => Acquired::Busy,
            })
        };
        keys.iter().zip(pairs.chunks(2)).map(decode).collect()
    }
}

/// Copies the bytes out of the reply, which the local cache must not keep alive.
pub fn value(key: &Key, copy: &Frame) -> Option<Value> {
    match (copy, &key.map.layout) {
        (Frame::String(string), _) => Some(Value::String(Bytes::copy_from_slice(string))),
        (Frame::Array(items), Layout::Hash(members)) => {
            // Redis keeps the order only of small hashes, and cold and warm must answer alike.
            let mut pairs = items.chunks_exact(2).cycle();
            let field = |(name, _): &(Bytes, usize)| {
                let pair =
                    pairs.by_ref().take(items.len() / 2).find(|p| p[0].bytes() == Some(name))?;
                Some((name.clone(), Bytes::copy_from_slice(pair[1].bytes()?)))
            };
            Some(Value::Hash(members.iter().filter_map(field).collect()))
        }
        _ => None,
    }
}

pub struct Filling {
    pub name: Bytes,
    pub token: Token,
    /// `None` gives the token back.
    pub copy: Option<(Arc<Entry>, Duration)>,
}

pub struct Fill(pub Channel);

impl Work for Fill {
    type Job = Vec<Filling>;
    /// Whether each was stored.
    type Output = Vec<bool>;

    const MAX_WEIGHT: usize = MAX_KEYS;
    const MAX_SLOW: usize = 4;

    async fn run(&self, jobs: Vec<Vec<Filling>>) -> Vec<Vec<bool>> {
        // The script reads the guards once, so it must not meet one token twice.
        let mut seen = HashSet::default();
        let first = |filling| {
            let filling: &Filling = filling;
            seen.insert((&filling.name, &filling.token.text)).then_some(filling)
        };
        let all: Vec<_> = jobs.iter().flatten().map(first).collect();
        let sent: Vec<_> = all.iter().flatten().copied().collect();
        let fill = |shard, fillings| self.fill(shard, fillings);
        let verdicts = self.0.links.shards.scatter(sent, |filling| &filling.name, fill).await;
        let mut verdicts = verdicts.unwrap_or_default().into_iter();
        let mut stored = all.iter().map(|sent| sent.is_some() && verdicts.next() == Some(true));
        jobs.iter().map(|job| stored.by_ref().take(job.len()).collect()).collect()
    }
}

impl Fill {
    async fn fill(&self, shard: &Shard, fillings: Vec<&Filling>) -> Result<Vec<bool>, RedisError> {
        let reply = match self.send(shard, &FILL, &fillings, true).await {
            Err(error) if error.has_code(&["OOM"]) => {
                self.send(shard, &GIVE_BACK, &fillings, false).await
            }
            result => result,
        }?;
        let stored = |nth| reply.items().get(nth) == Some(&Frame::Integer(1));
        Ok((0..fillings.len()).map(stored).collect())
    }

    async fn send(
        &self,
        shard: &Shard,
        script: &'static Script,
        fillings: &[&Filling],
        store: bool,
    ) -> Result<Frame, RedisError> {
        let mut call = shard.call(script);
        call.arg(&self.0.epoch);
        for Filling { name, token, copy } in fillings {
            let copy = copy.as_ref().filter(|_| store).map(|(entry, life)| Copy {
                value: entry.value.as_ref(),
                deadline_ms: token.seen_at_ms + life.as_millis() as i64,
            });
            push_copy(call.key(name).arg(&token.text), copy);
        }
        shard.run(&call).await
    }
}
