//! Error lines that several commands give.

use std::borrow::Cow;

use crate::mapping::claim::Claim;
use crate::resp::Args;

pub const NO_AUTH: &str = "NOAUTH Authentication required.";
pub const NOT_IN_MULTI: &str = "ERR Command not allowed inside a transaction";
pub const NOT_ATOMIC: &str = "ERR writing both rows and plain Redis keys cannot be atomic; \
                              split the write, or set allow_non_atomic_multi = true";

pub fn wrong_arity(name: &str) -> String {
    format!("ERR wrong number of arguments for '{name}' command")
}

pub fn lacks_map(claim: &Claim) -> String {
    format!(
        "ERR this key stands for a row under the map '{}', which this proxy lacks. Add the map \
         here; or, if it has been removed, wait until no proxy has had it for 30 s",
        claim.key
    )
}

pub fn no_meaning(name: &str) -> String {
    format!("ERR '{name}' has no meaning on a mapped key")
}

/// The name of an unknown command, cut to a length that an error can quote.
pub fn printable_name<'a>(args: Args<'a>) -> Cow<'a, str> {
    let name = args.get(0).unwrap_or_default();
    String::from_utf8_lossy(&name[..name.len().min(128)])
}
