//! What each command means on a value: Redis's replies and errors, and the edits that follow.

mod call;
mod expiry;
mod float;
mod generic;
mod hash;
mod lcs;
mod set;
mod string;
mod table;
#[cfg(test)]
mod tests;
mod value;

pub use self::call::{Edits, ErrorLine};
pub use self::table::{Blindness, Kind, Op, arity_fits};
pub use self::value::{Edit, Expiry, Keys, Value};
