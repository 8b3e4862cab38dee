//! Redis's ACL rules, evaluated in the proxy for the commands that Redis never sees.
//!
//! Channel rules are left to Redis, since pub/sub always runs there as the client's own user.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use sha2::{Digest, Sha256};

use super::commands::{CommandInfo, CommandTable, KeyAccess};
use crate::glob;
use crate::resp::{Args, parse_integer};

#[derive(Debug, Default)]
pub struct Acl {
    users: HashMap<Bytes, Arc<User>>,
}

#[derive(Debug, Default)]
pub struct User {
    name: String,
    enabled: bool,
    no_password: bool,
    /// SHA-256, in hexadecimal.
    password_hashes: Vec<Vec<u8>>,
    unrestricted: bool,
    /// A command is allowed if one selector allows it together with all of its keys.
    selectors: Vec<Selector>,
    is_redis_7_0: bool,
}

#[derive(Debug, Default)]
struct Selector {
    all_commands: bool,
    commands: HashMap<String, Permit>,
    patterns: Vec<(KeyAccess, Vec<u8>)>,
}

#[derive(Debug)]
enum Permit {
    Always,
    FirstArgumentIn(Vec<String>),
}

impl Acl {
    /// `lines` is the reply to ACL LIST. Key rules are taken as they hold in `database`.
    pub fn parse(lines: &[Bytes], table: &CommandTable, database: u32) -> Self {
        let user = |line: &Bytes| {
            let words: Vec<_> = line.split(|&byte| byte == b' ').collect();
            let [b"user", name, rules @ ..] = &words[..] else { return None };
            Some((line.slice_ref(name), Arc::new(User::parse(name, rules, table, database))))
        };
        Self { users: lines.iter().filter_map(user).collect() }
    }

    pub fn user(&self, name: &[u8]) -> Option<&Arc<User>> {
        self.users.get(name)
    }
}

impl User {
    pub fn unrestricted() -> Self {
        Self { enabled: true, no_password: true, unrestricted: true, ..Self::default() }
    }

    fn parse(name: &[u8], rules: &[&[u8]], table: &CommandTable, database: u32) -> Self {
        let name = String::from_utf8_lossy(name).into_owned();
        let mut user = Self { name, is_redis_7_0: table.is_redis_7_0, ..Self::default() };
        // A pattern may end in a parenthesis too, so only the opening ones divide the selectors.
        for group in rules.chunk_by(|_, next| !next.starts_with(b"(")) {
            let mut rules = group.to_vec();
            if let Some(first) = rules[0].strip_prefix(b"(") {
                rules[0] = first;
                let last = rules.len() - 1;
                rules[last] = rules[last].strip_suffix(b")").unwrap_or(rules[last]);
            }
            rules.retain(|rule| !user.apply(rule));
            user.selectors.extend(Selector::parse(&rules, table, database));
        }
        user.unrestricted = user.selectors.iter().any(Selector::allows_everything);
        user
    }

    /// Returns whether the rule is about the user, as opposed to a selector.
    fn apply(&mut self, rule: &[u8]) -> bool {
        match rule {
            b"on" => self.enabled = true,
            b"nopass" => self.no_password = true,
            [b'#', hash @ ..] => self.password_hashes.push(hash.to_vec()),
            b"off" | b"sanitize-payload" | b"skip-sanitize-payload" => {}
            _ => return false,
        }
        true
    }

    pub fn accepts(&self, password: &[u8]) -> bool {
        let hash: String = Sha256::digest(password).iter().map(|b| format!("{b:02x}")).collect();
        let known = self.password_hashes.iter().any(|known| known == hash.as_bytes());
        self.enabled && (self.no_password || known)
    }

    pub fn needs_no_password(&self) -> bool {
        self.enabled && self.no_password
    }

    #[inline]
    pub fn is_unrestricted(&self) -> bool {
        self.unrestricted
    }

    /// The error is Redis's NOPERM line.
    #[inline]
    pub fn check(&self, info: &CommandInfo, args: Args) -> Result<(), String> {
        if self.unrestricted || info.no_auth { Ok(()) } else { self.check_selectors(info, args) }
    }

    fn check_selectors(&self, info: &CommandInfo, args: Args) -> Result<(), String> {
        let mut may_run = false;
        for selector in self.selectors.iter().filter(|selector| selector.may_run(info, args)) {
            may_run = true;
            let mut allowed = true;
            info.keys(args, |at, access| allowed = allowed && selector.may_use(&args[at], access));
            if allowed {
                return Ok(());
            }
        }
        let refusal = format!("has no permissions to run the '{}' command", info.name);
        Err(match (may_run, self.is_redis_7_0) {
            (false, false) => format!("NOPERM User {} {refusal}", self.name),
            (false, true) => format!("NOPERM this user {refusal}"),
            (true, false) => "NOPERM No permissions to access a key".into(),
            (true, true) => {
                "NOPERM this user has no permissions to access one of the keys used as arguments"
                    .into()
            }
        })
    }
}

impl Selector {
    /// `None` if a rule is not understood, since it may be a restriction.
    fn parse(rules: &[&[u8]], table: &CommandTable, database: u32) -> Option<Self> {
        let (mut selector, mut in_database) = (Self::default(), true);
        for rule in rules {
            let mut permit_keys = |read, write, pattern: &[u8]| {
                selector.patterns.push((KeyAccess { read, write }, pattern.to_vec()));
            };
            match rule {
                [b'~', pattern @ ..] | [b'%', b'R', b'W', b'~', pattern @ ..] => {
                    permit_keys(true, true, pattern);
                }
                [b'%', b'R', b'~', pattern @ ..] => permit_keys(true, false, pattern),
                [b'%', b'W', b'~', pattern @ ..] => permit_keys(false, true, pattern),
                [sign @ (b'+' | b'-'), target @ ..] => {
                    let target = str::from_utf8(target).ok()?.to_ascii_lowercase();
                    selector.apply_command_rule(*sign == b'+', &target, table);
                }
                [b'&', ..] | &b"resetchannels" | &b"alldbs" => {}
                // Valkey can confine a selector to some databases.
                &b"resetdbs" => in_database = false,
                [b'd', b'b', b'=', list @ ..] => {
                    let mut numbers = list.split(|&byte| byte == b',').map(parse_integer);
                    in_database = numbers.any(|number| number == Some(database.into()));
                }
                _ => return None,
            }
        }
        selector.patterns.retain(|_| in_database);
        Some(selector)
    }

    fn apply_command_rule(&mut self, allow: bool, target: &str, table: &CommandTable) {
        self.all_commands = allow && (self.all_commands || target == "@all");
        for info in table.iter() {
            let covered = match target.strip_prefix('@') {
                Some("all") => true,
                Some(category) => info.categories.iter().any(|own| own == category),
                None => info.name == target || info.name.split('|').next() == Some(target),
            };
            match (covered, allow) {
                (true, true) => drop(self.commands.insert(info.name.clone(), Permit::Always)),
                (true, false) => drop(self.commands.remove(&info.name)),
                (false, true) if !info.is_container() => self.permit_first_argument(info, target),
                (false, _) => {}
            }
        }
    }

    /// Applies a rule such as `+select|0`, if it is about this command.
    fn permit_first_argument(&mut self, info: &CommandInfo, target: &str) {
        let Some((_, argument)) = target.split_once('|').filter(|(name, _)| *name == info.name)
        else {
            return;
        };
        let permit = self.commands.entry(info.name.clone());
        if let Permit::FirstArgumentIn(words) = permit.or_insert(Permit::FirstArgumentIn(vec![])) {
            words.push(argument.into());
        }
    }

    fn allows_everything(&self) -> bool {
        let all_keys = |(access, pattern): &(KeyAccess, Vec<u8>)| {
            access.read && access.write && pattern == b"*"
        };
        self.all_commands && self.patterns.iter().any(all_keys)
    }

    fn may_run(&self, info: &CommandInfo, args: Args) -> bool {
        // A command that Redis lacks follows the rules of its stand-in. Categories cannot decide,
        // because Redis 7.0 lists whichever rules add up to the same set of its own commands.
        self.all_commands
            || match self.commands.get(info.stand_in.unwrap_or(&info.name)) {
                None => false,
                Some(Permit::Always) => true,
                Some(Permit::FirstArgumentIn(words)) => words.iter().any(|word| args.is(1, word)),
            }
    }

    fn may_use(&self, key: &[u8], needed: KeyAccess) -> bool {
        self.patterns.iter().any(|(granted, pattern)| {
            (granted.read || !needed.read)
                && (granted.write || !needed.write)
                && glob::matches(pattern, key)
        })
    }
}
