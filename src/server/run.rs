//! Finds the consecutive commands that may run together, and writes their replies. No I/O.

use std::ops::Range;
use std::sync::Arc;

use super::connection::Requests;
use super::routing::{Class, Policy};
use crate::copies::local_reads::{KeyRef, Read};
use crate::engine::aside::AsideCommand;
use crate::failure::Failure;
use crate::mapping::group::{AtomicGroup, MappedCommand};
use crate::mapping::ops::{Keys, Op, Value};
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::{Args, ReplyScanner, Writer};
use crate::store::MAX_KEYS;
use crate::trust::unix_millis;

/// Replies can turn large without warning, so this bounds what one client's reads can hold at once.
const MAX_READS: usize = 128;
/// The replies to commands on `aside` keys come all at once, whatever their size.
const MAX_LARGE_REPLIES: usize = 16;

/// Consecutive commands of one of four kinds: plain commands; reads, both mapped and plain; writes
/// to rows; or commands on `aside` keys. Reads may overtake each other, but none overtakes a write.
pub struct Run<'a> {
    pub policy: &'a Policy,
    requests: &'a Requests,
    /// Where in `requests` it starts.
    first: usize,
    /// One for each command, unless they are `writes` or `asides`.
    members: Vec<Member>,
    /// The mapped keys that its reads name.
    pub wanted: Vec<KeyRef<'a>>,
    /// The ranges of `wanted` that must each come from one instant.
    pub groups: Vec<Range<usize>>,
    /// How many of `members` go to Redis.
    pub forwards: usize,
    pub writes: Vec<AtomicGroup>,
    pub asides: Vec<AsideCommand<'a>>,
    /// Saves a lookup, since a pipeline mostly repeats one command.
    last_command: Option<(&'a [u8], &'a CommandInfo)>,
}

enum Member {
    Forward,
    Read(&'static Op, Range<usize>),
    /// A MULTI of this many mapped reads. They and its EXEC follow.
    Multi(usize),
    Exec,
}

/// What the state of a client allows in its next run.
pub struct RunLimits {
    pub max_commands: usize,
    /// Whether plain commands may go over a shared connection.
    pub may_forward: bool,
    /// Whether a MULTI that only reads may be answered without a transaction.
    pub may_take_multi: bool,
}

impl<'a> Run<'a> {
    pub fn gather(
        policy: &'a Policy,
        requests: &'a Requests,
        first: usize,
        limits: RunLimits,
    ) -> Self {
        let last = requests.len().min(first + limits.max_commands);
        let mut run = Self {
            policy,
            requests,
            first,
            members: Vec::with_capacity(last - first),
            wanted: Vec::with_capacity(last - first),
            groups: Vec::new(),
            forwards: 0,
            writes: Vec::new(),
            asides: Vec::new(),
            last_command: None,
        };
        let mut forwarded_writes = 0;
        while first + run.len() < last && run.members.len() - forwarded_writes < MAX_READS {
            let (args, known) = (requests.args(first + run.len()), run.wanted.len());
            let Some(info) = run.find(args) else { break };
            let may_read = forwarded_writes == 0 && run.writes.is_empty();
            match Class::of(policy, info, args, &mut run.wanted) {
                Class::Aside if run.len() == run.asides.len() => {
                    let command =
                        policy.keys.aside_command(info, args, policy.keys.mapped_database);
                    if !run.may_take_aside(&command) {
                        break;
                    }
                    run.asides.push(command);
                }
                _ if !run.asides.is_empty() => break,
                Class::Forward { writes }
                    if limits.may_forward
                        && run.writes.is_empty()
                        && (!writes || run.forwards == run.members.len()) =>
                {
                    run.forwards += 1;
                    forwarded_writes += usize::from(writes);
                    run.members.push(Member::Forward);
                }
                Class::Read(op) if may_read && run.has_room(known) => {
                    run.members.push(Member::Read(op, known..run.wanted.len()));
                    run.group(known);
                }
                Class::Write(op) if run.members.is_empty() => {
                    let command = run.mapped_command(op, args);
                    run.writes.push(AtomicGroup::single(command));
                }
                Class::Other if may_read && limits.may_take_multi && run.take_multi(info, args) => {
                }
                _ => {
                    run.wanted.truncate(known);
                    break;
                }
            }
        }
        run
    }

    pub fn len(&self) -> usize {
        self.members.len() + self.writes.len() + self.asides.len()
    }

    pub fn forwarded(&self) -> impl Iterator<Item = &'a [u8]> {
        let members = (self.first..).zip(&self.members);
        let members = members.filter(|(_, member)| matches!(member, Member::Forward));
        members.map(|(nth, _)| self.requests.args(nth).bytes())
    }

    /// Whether none of its commands writes, from the `nth` on.
    pub fn only_reads_from(&self, nth: usize) -> bool {
        (self.first + nth..self.first + self.len())
            .all(|at| self.policy.find(self.requests.args(at)).is_some_and(|info| !info.writes))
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
        while let Some(member) = self.members.get(done).filter(|_| out.written() <= full) {
            match (member, &mut forwarded) {
                (Member::Multi(reads), _) => {
                    self.answer_multi(done + 1..done + 1 + reads, found, out);
                    done += reads + 1;
                }
                (Member::Forward, Ok(replies)) => {
                    let len = ReplyScanner::default().scan(replies).ok().flatten().unwrap_or(0);
                    out.raw(replies.split_off(..len).unwrap_or_default());
                }
                (Member::Forward, Err(error)) => out.error(error),
                (Member::Read(..) | Member::Exec, _) => self.answer_read(done, found, out),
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
        let info = &**self.policy.find(args)?;
        let is_whole = info.name.len() == name.len() && !info.is_container();
        self.last_command = is_whole.then_some((name, info));
        Some(info)
    }

    fn mapped_command(&mut self, op: &'static Op, args: Args) -> MappedCommand {
        let keys = self.wanted.drain(..).map(|key| key.to_key()).collect();
        MappedCommand { op, raw: args.to_command(), keys }
    }

    fn may_take_aside(&self, next: &AsideCommand) -> bool {
        let Some(first) = self.asides.first() else { return true };
        let is_local = |command: &AsideCommand| self.policy.may_renew_locally(command.info);
        if is_local(first) || is_local(next) {
            // These run side by side, so each must have a key of its own.
            let is_new = self.asides.iter().all(|known| known.keys[0].name != next.keys[0].name);
            return is_local(first) && is_local(next) && is_new && self.len() < MAX_READS;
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

    /// Has the keys from `from` on read at one instant.
    fn group(&mut self, from: usize) {
        if self.wanted.len() - from > 1 {
            self.groups.push(from..self.wanted.len());
        }
    }

    /// Takes a MULTI that has arrived whole and only reads mapped keys.
    fn take_multi(&mut self, info: &CommandInfo, args: Args) -> bool {
        let (policy, start, known) = (self.policy, self.members.len(), self.wanted.len());
        let is = |role, info: &CommandInfo, args: Args| {
            info.role == role && args.len() == 1 && policy.authorise(info, args).is_ok()
        };
        if !is(Role::Multi, info, args) {
            return false;
        }
        self.members.push(Member::Multi(0));
        for nth in (self.first + start + 1..self.requests.len()).take(MAX_READS) {
            let (args, before) = (self.requests.args(nth), self.wanted.len());
            let Some(info) = self.find(args) else { break };
            if is(Role::Exec, info, args) && self.has_room(known) {
                self.members[start] = Member::Multi(self.members.len() - start - 1);
                self.members.push(Member::Exec);
                self.group(known);
                return true;
            }
            let Class::Read(op) = Class::of(policy, info, args, &mut self.wanted) else { break };
            self.members.push(Member::Read(op, before..self.wanted.len()));
        }
        self.members.truncate(start);
        false
    }

    fn answer_multi(&self, reads: Range<usize>, found: &[Read], out: &mut Writer) {
        out.ok();
        for _ in reads.clone() {
            out.simple("QUEUED");
        }
        let failure = self.members[reads.clone()].iter().find_map(|member| match member {
            Member::Read(_, keys) => failure_in(&found[keys.clone()]),
            _ => None,
        });
        if let Some(failure) = failure {
            return out.error(&failure.line());
        }
        out.array(reads.len());
        for nth in reads {
            self.answer_read(nth, found, out);
        }
    }

    #[inline]
    fn answer_read(&self, nth: usize, found: &[Read], out: &mut Writer) {
        let Member::Read(op, keys) = &self.members[nth] else { return };
        let (args, found) = (self.requests.args(self.first + nth), &found[keys.clone()]);
        if let Some(failure) = failure_in(found) {
            out.error(&failure.line());
        } else if let Err(error) = op.run(args, &Found(found), out) {
            out.error(&error);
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
