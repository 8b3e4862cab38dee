//! Who a connection is, and what it speaks.

use bytes::Bytes;

use super::commands::Role;
use crate::resp::{Args, Protocol, parse_integer};

/// Two connections with the same login answer a command alike, so their clients can share one.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Login {
    pub username: Option<Bytes>,
    pub password: Option<Bytes>,
    pub database: u32,
    pub protocol: Protocol,
}

impl Login {
    /// A user with no password takes any.
    pub fn auth_command(&self) -> Vec<u8> {
        let username = self.username.as_deref().unwrap_or(b"default");
        crate::resp::command(&[b"AUTH", username, self.password.as_deref().unwrap_or_default()])
    }

    /// The login that a command leads to, if Redis accepts it.
    pub fn after(&self, role: Role, args: Args) -> Self {
        let mut login = self.clone();
        let arg = |at| args.get(at).map(Bytes::copy_from_slice);
        match role {
            Role::Auth if args.len() == 2 => (login.username, login.password) = (None, arg(1)),
            Role::Auth => (login.username, login.password) = (arg(1), arg(2)),
            Role::Select => {
                let number =
                    args.get(1).and_then(parse_integer).and_then(|number| number.try_into().ok());
                login.database = number.unwrap_or(login.database);
            }
            Role::Hello => {
                login.protocol = match args.get(1) {
                    Some(b"2") => Protocol::Resp2,
                    Some(b"3") => Protocol::Resp3,
                    _ => login.protocol,
                };
                let mut at = 2;
                while at < args.len() {
                    if args.is(at, "auth") {
                        (login.username, login.password) = (arg(at + 1), arg(at + 2));
                        at += 1;
                    }
                    at += 2;
                }
            }
            _ => {}
        }
        login
    }
}
