//! Unique names for tokens, epochs and proxies.

use std::sync::LazyLock;

/// Sixteen characters that no other token, epoch or follower has.
pub fn new_token() -> String {
    // fastrand seeds itself from the clock and the thread, which two containers could share.
    static SALT: LazyLock<u64> = LazyLock::new(|| {
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id())
    });
    format!("{:016x}", fastrand::u64(..) ^ *SALT)
}
