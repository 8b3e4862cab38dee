//! Which keys in Redis are the proxies'.
//!
//! A proxy claims a map's pattern in the ownership record, if `existing_keys` finds no key there
//! that is someone else's. It then announces the claim for as long as it has the map. Proxies that
//! lack the map keep their clients from writing its keys, until `ending` removes the claim.

mod claims;
mod ending;
mod existing_keys;
mod fields;
mod listener;

pub use self::claims::Ownership;
pub use self::ending::end_abandoned_claims;
pub use self::existing_keys::complaint;
pub use self::listener::read_claims;
pub(super) use self::listener::wait_for_claims;
