//! Commands that change `aside` keys. They run in the proxy on the assumption that no key has a
//! copy, and again on the real copies if that mattered and was wrong.

use std::hash::BuildHasher;
use std::time::Instant;

use super::debt;
use super::edits::{Edited, Edits};
use super::ledger::{absent, call, copies, push_key};
use crate::cache::scripts::{ASIDE_DROP, ASIDE_SET};
use crate::cache::{Cache, Entry, Failure};
use crate::mapping::map::Key;
use crate::mapping::ops::Value;
use crate::mapping::unit::Step;
use crate::redis::{Call, Script};
use crate::resp::{Frame, Protocol};

/// One key's part of a call to `aside_set`, which describes the fields.
struct Request<'a> {
    key: &'a Key,
    assumed: String,
    edit: &'static str,
    value: &'a [u8],
    life_ms: u128,
    marks: [u8; 3],
}

impl Cache {
    /// Returns each command's reply.
    pub(super) async fn edit_aside(
        &self,
        steps: &[Step],
        protocol: Protocol,
    ) -> Result<Vec<Vec<u8>>, Failure> {
        let mut edits = Edits::run(steps, Vec::new(), protocol);
        let keys: Vec<_> = edits.keys.values().map(|edited| edited.key).collect();
        let parts = self.parts(&keys);
        if let [all] = &parts[..] {
            let (started, mut turn) = (Instant::now(), None);
            for attempt in 0.. {
                let requests = edits.requests(all, true);
                let Some(copies) = self.apply_requests(&requests).await? else { break };
                if started.elapsed() > self.config().redis.command_timeout {
                    return Err(Failure::new(
                        "ERR the key kept changing; nothing was written".into(),
                    ));
                }
                if attempt > 0 && turn.is_none() {
                    let hash = foldhash::fast::FixedState::default().hash_one(&keys[0].name);
                    let turns = &self.aside.turns;
                    turn = Some(turns[hash as usize % turns.len()].lock().await);
                }
                edits = Edits::run(steps, copies, protocol);
            }
        } else {
            // Several calls cannot be atomic, nor undone, so these read first and assume nothing.
            if edits.keys.values().any(|edited| edited.consulted.get()) {
                edits = Edits::run(steps, self.read_unrecorded(&keys, &parts).await?, protocol);
            }
            for part in &parts {
                let requests = edits.requests(part, false);
                self.apply_requests(&requests).await?;
            }
        }
        debt::repay(edits.keys.values().filter(|edited| edited.answers_miss).count());
        self.outlast_read_leases(Instant::now()).await;
        Ok(edits.replies)
    }

    async fn read_unrecorded(
        &self,
        keys: &[&Key],
        parts: &[Vec<usize>],
    ) -> Result<Vec<Entry>, Failure> {
        let mut found = vec![absent(); keys.len()];
        for part in parts {
            let requests: Vec<_> = part.iter().map(|&place| Request::peek(keys[place])).collect();
            for (&place, copy) in
                part.iter().zip(self.apply_requests(&requests).await?.unwrap_or_default())
            {
                found[place] = copy;
            }
        }
        Ok(found)
    }

    /// Returns the copies, with nothing changed, if they are not as the requests assume.
    async fn apply_requests(
        &self,
        requests: &[Request<'_>],
    ) -> Result<Option<Vec<Entry>>, Failure> {
        let marked = |mark| requests.iter().any(|request| request.marks.contains(&mark));
        let asked = Instant::now();
        let verdicts = match self.send_requests(requests).await {
            Ok(Frame::String(verdicts)) => verdicts,
            Ok(reply) => return Ok(Some(copies(&reply, asked).collect())),
            // An older copy may still be there, so only a command that edits nothing can go on.
            Err(failure) if marked(b'e') || requests.iter().any(|r| !r.edit.is_empty()) => {
                return Err(failure);
            }
            Err(_) => {
                if marked(b'm') {
                    self.aside.note_unrecorded_miss();
                }
                Default::default()
            }
        };
        for (nth, Request { key, edit, .. }) in requests.iter().enumerate() {
            match (verdicts.get(nth), *edit) {
                (Some(b'1'), _) => key.map.stats.writes.add(1),
                (_, "s" | "k") => key.map.stats.refused_stores.add(1),
                _ => {}
            }
        }
        Ok(None)
    }

    async fn send_requests(&self, requests: &[Request<'_>]) -> Result<Frame, Failure> {
        let keys: Vec<_> = requests.iter().map(|request| request.key).collect();
        let epoch = self.epoch_for(&keys);
        let links = self.links_in(epoch.as_deref(), &keys)?;
        let shard = links.shards.of(&keys[0].name);
        let prepare = |script: &'static Script, epoch: &str| {
            let mut call = call(shard, script, self.aside.unrecorded_miss());
            requests.iter().fold(call.arg(epoch), |call, request| request.push(call));
            call
        };
        let mut reply = match &epoch {
            Some(epoch) => shard.run(&prepare(&ASIDE_SET, &epoch.id)).await,
            None => shard.run(&prepare(&ASIDE_DROP, "")).await,
        };
        if reply.as_ref().is_err_and(|error| error.has_code(&["OOM"])) {
            reply = shard.run(&prepare(&ASIDE_DROP, "")).await;
        }
        // A slot may have moved, and an eviction reaches whoever still trusts its former owner.
        let at_rest = reply.is_ok() && epoch.is_some_and(|epoch| !epoch.has_ended());
        if links.shards.layout.is_some() && !at_rest {
            self.evict(&keys.into_iter().cloned().collect::<Vec<_>>()).await?;
            return Ok(reply.unwrap_or(Frame::String(Default::default())));
        }
        Ok(reply?)
    }
}

impl Edits<'_> {
    fn requests(&self, places: &[usize], checked: bool) -> Vec<Request<'_>> {
        places.iter().map(|&place| Request::of(&self.keys[place], checked)).collect()
    }
}

impl<'a> Request<'a> {
    fn of(edited: &'a Edited, checked: bool) -> Self {
        let assumed = match &edited.before.value {
            _ if !checked || !edited.consulted.get() => String::new(),
            Some(Value::String(copy)) => sha1_smol::Sha1::from(copy).digest().to_string(),
            _ => "-".into(),
        };
        let (edit, value) = match (&edited.after, edited.life) {
            (Some(Some(Value::String(value))), Some(_)) => ("s", &value[..]),
            (Some(Some(Value::String(value))), None) => ("k", &value[..]),
            (Some(_), _) => ("d", &[][..]),
            (None, Some(_)) => ("l", &[][..]),
            (None, None) => ("", &[][..]),
        };
        let life = edited.life.unwrap_or_else(|| edited.key.map.fresh_life());
        let marks = [(edited.answers_miss, b'a'), (edited.is_miss, b'm'), (edited.evicts, b'e')];
        let marks = marks.map(|(applies, letter)| if applies { letter } else { b'-' });
        Self { key: edited.key, assumed, edit, value, life_ms: life.as_millis().max(1), marks }
    }

    /// Assumes what no copy can be, and so gets the copy back.
    fn peek(key: &'a Key) -> Self {
        Self { key, assumed: "?".into(), edit: "", value: &[], life_ms: 1, marks: *b"---" }
    }

    fn push<'c>(&self, call: &'c mut Call) -> &'c mut Call {
        push_key(call, self.key).arg(&self.assumed).arg(self.edit).arg(self.value);
        call.number(self.life_ms).arg(self.marks)
    }
}
