//! Finds the consecutive commands that may run together, and writes their replies. No I/O.

use std::ops::Range;
use std::sync::Arc;

use super::mapped::{Context, Fast};
use super::requests::Requests;
use crate::copies::local_reads::{Read, Wanted};
use crate::engine::aside::AsideCommand;
use crate::failure::Failure;
use crate::mapping::ops::{Keys, Op, Value};
use crate::mapping::unit::{Step, Unit};
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::{Args, ReplyScanner, Writer};
use crate::store::scripts::MAX_KEYS;
use crate::trust::unix_millis;

/// Replies can turn large without warning, so this bounds what one client's reads can hold at once.
const MAX_READS: usize = 128;
/// The replies to commands on `aside` keys come all at once, whatever their size.
const MAX_LARGE_REPLIES: usize = 16;

/// Reads may pass each other, so mapped and plain ones mix; nothing passes a write.
pub struct Run<'a> {
    context: &'a Context,
    requests: &'a Requests,
    first: usize,
    /// One for each command, unless they are `writes` or `asides`.
    parts: Vec<Part>,
    pub wanted: Vec<Wanted<'a>>,
    /// The ranges of `wanted` that must each come from one instant.
    pub groups: Vec<Range<usize>>,
    pub forwards: usize,
    pub writes: Vec<Unit>,
    pub asides: Vec<AsideCommand<'a>>,
    /// A pipeline mostly repeats one command.
    last_command: Option<(&'a [u8], &'a CommandInfo)>,
}

enum Part {
    Forward,
    Read(&'static Op, Range<usize>),
    /// A MULTI of this many mapped reads. They and its EXEC follow.
    Multi(usize),
    Exec,
}

/// What the state of a connection allows.
pub struct Leave {
    pub commands: usize,
    pub forwards: bool,
    pub transactions: bool,
}

impl<'a> Run<'a> {
    pub fn gather(
        context: &'a Context,
        requests: &'a Requests,
        first: usize,
        leave: Leave,
    ) -> Self {
        let last = requests.len().min(first + leave.commands);
        let mut run = Self {
            context,
            requests,
            first,
            parts: Vec::with_capacity(last - first),
            wanted: Vec::with_capacity(last - first),
            groups: Vec::new(),
            forwards: 0,
            writes: Vec::new(),
            asides: Vec::new(),
            last_command: None,
        };
        let mut forwarded_writes = 0;
        while first + run.len() < last && run.parts.len() - forwarded_writes < MAX_READS {
            let (args, known) = (requests.args(first + run.len()), run.wanted.len());
            let Some(info) = run.find(args) else { break };
            let may_read = forwarded_writes == 0 && run.writes.is_empty();
            match context.classify(info, args, &mut run.wanted) {
                Fast::Aside if run.len() == run.asides.len() => {
                    let command = context.aside_command(info, args, context.mapped_database);
                    if !run.may_take_aside(&command) {
                        break;
                    }
                    run.asides.push(command);
                }
                _ if !run.asides.is_empty() => break,
                Fast::Forward { writes }
                    if leave.forwards
                        && run.writes.is_empty()
                        && (!writes || run.forwards == run.parts.len()) =>
                {
                    run.forwards += 1;
                    forwarded_writes += usize::from(writes);
                    run.parts.push(Part::Forward);
                }
                Fast::Read(op) if may_read && run.has_room(known) => {
                    run.parts.push(Part::Read(op, known..run.wanted.len()));
                    run.group(known);
                }
                Fast::Write(op) if run.parts.is_empty() => {
                    let step = run.step(op, args);
                    run.writes.push(Unit::single(step));
                }
                Fast::Slow if may_read && leave.transactions && run.take_multi(info, args) => {}
                _ => {
                    run.wanted.truncate(known);
                    break;
                }
            }
        }
        run
    }

    pub fn len(&self) -> usize {
        self.parts.len() + self.writes.len() + self.asides.len()
    }

    pub fn forwarded(&self) -> impl Iterator<Item = &'a [u8]> {
        let parts = (self.first..).zip(&self.parts);
        let parts = parts.filter(|(_, part)| matches!(part, Part::Forward));
        parts.map(|(nth, _)| self.requests.args(nth).bytes())
    }

    /// Stops once `out` holds `full` bytes, and returns how many commands it has answered.
    pub fn answer(
        &self,
        found: &[Read],
        mut forwarded: Result<&[u8], &str>,
        out: &mut Writer,
        full: usize,
    ) -> usize {
        let mut done = 0;
        while let Some(part) = self.parts.get(done).filter(|_| out.written() <= full) {
            match (part, &mut forwarded) {
                (Part::Multi(reads), _) => {
                    self.answer_multi(done + 1..done + 1 + reads, found, out);
                    done += reads + 1;
                }
                (Part::Forward, Ok(replies)) => {
                    let len = ReplyScanner::default().scan(replies).ok().flatten().unwrap_or(0);
                    out.raw(replies.split_off(..len).unwrap_or_default());
                }
                (Part::Forward, Err(error)) => out.error(error),
                (Part::Read(..) | Part::Exec, _) => self.answer_read(done, found, out),
            }
            done += 1;
        }
        done
    }

    #[inline]
    fn find(&mut self, args: Args<'a>) -> Option<&'a CommandInfo> {
        let name = args.get(0)?;
        if let Some((_, info)) = self.last_command.filter(|(last, _)| *last == name) {
            return Some(info);
        }
        let info = &**self.context.find(args)?;
        let is_whole = info.name.len() == name.len() && !info.is_container();
        self.last_command = is_whole.then_some((name, info));
        Some(info)
    }

    fn step(&mut self, op: &'static Op, args: Args) -> Step {
        let keys = self.wanted.drain(..).map(|key| key.to_key()).collect();
        Step { op, command: args.to_command(), keys }
    }

    fn may_take_aside(&self, next: &AsideCommand) -> bool {
        let Some(first) = self.asides.first() else { return true };
        let from_memory = |command: &AsideCommand| self.context.renews_from_memory(command.info);
        if from_memory(first) || from_memory(next) {
            // These run side by side, so each must have a key of its own.
            let is_new = self.asides.iter().all(|known| known.keys[0].name != next.keys[0].name);
            return from_memory(first) && from_memory(next) && is_new && self.len() < MAX_READS;
        }
        let may_be_large = |command: &&AsideCommand| !command.has_small_reply();
        // A move may be refused, which must not fail the others.
        let moves = |command: &AsideCommand| command.takes_plain_data().is_some();
        self.len() < MAX_READS
            && !moves(first)
            && !moves(next)
            && self.asides.iter().filter(may_be_large).count() < MAX_LARGE_REPLIES
    }

    /// Whether one script can take the keys from `known` on as well.
    fn has_room(&self, known: usize) -> bool {
        known == 0 || self.wanted.len() <= MAX_KEYS
    }

    fn group(&mut self, from: usize) {
        if self.wanted.len() - from > 1 {
            self.groups.push(from..self.wanted.len());
        }
    }

    /// Takes a MULTI that has arrived whole and only reads mapped keys.
    fn take_multi(&mut self, info: &CommandInfo, args: Args) -> bool {
        let (context, start, known) = (self.context, self.parts.len(), self.wanted.len());
        let is = |role, info: &CommandInfo, args: Args| {
            info.role == role && args.len() == 1 && context.authorise(info, args).is_ok()
        };
        if !is(Role::Multi, info, args) {
            return false;
        }
        self.parts.push(Part::Multi(0));
        for nth in (self.first + start + 1..self.requests.len()).take(MAX_READS) {
            let (args, before) = (self.requests.args(nth), self.wanted.len());
            let Some(info) = self.find(args) else { break };
            if is(Role::Exec, info, args) && self.has_room(known) {
                self.parts[start] = Part::Multi(self.parts.len() - start - 1);
                self.parts.push(Part::Exec);
                self.group(known);
                return true;
            }
            let Fast::Read(op) = context.classify(info, args, &mut self.wanted) else { break };
            self.parts.push(Part::Read(op, before..self.wanted.len()));
        }
        self.parts.truncate(start);
        false
    }

    fn answer_multi(&self, reads: Range<usize>, found: &[Read], out: &mut Writer) {
        out.ok();
        reads.clone().for_each(|_| out.simple("QUEUED"));
        let failure = self.parts[reads.clone()].iter().find_map(|part| match part {
            Part::Read(_, keys) => failure_in(&found[keys.clone()]),
            _ => None,
        });
        if let Some(failure) = failure {
            return out.error(&failure.line());
        }
        out.array(reads.len());
        reads.for_each(|nth| self.answer_read(nth, found, out));
    }

    #[inline]
    fn answer_read(&self, nth: usize, found: &[Read], out: &mut Writer) {
        let Part::Read(op, keys) = &self.parts[nth] else { return };
        let (args, found) = (self.requests.args(self.first + nth), &found[keys.clone()]);
        match failure_in(found) {
            Some(failure) => out.error(&failure.line()),
            None => _ = op.run(args, &Found(found), out).inspect_err(|error| out.error(error)),
        }
    }
}

#[inline]
fn failure_in(found: &[Read]) -> Option<&Failure> {
    found.iter().find_map(|read| read.as_ref().err())
}

/// The keys of one read, none of which failed.
struct Found<'a>(&'a [Read]);

impl Keys for Found<'_> {
    fn now_ms(&self) -> i64 {
        unix_millis()
    }

    fn value(&self, nth: usize) -> Option<&Value> {
        self.0[nth].as_ref().ok()?.value.as_ref()
    }

    fn expires_at(&self, nth: usize) -> Option<i64> {
        Some(self.0[nth].as_ref().ok()?.expires_at(self.now_ms()))
    }

    fn identity(&self, nth: usize) -> usize {
        self.0[nth].as_ref().map_or(nth, |entry| Arc::as_ptr(entry) as usize)
    }
}
