//! The scripts in `lua`.

use std::sync::LazyLock;

use crate::redis::Script;
use crate::store::scripts::{scripts, without_prelude};

scripts! {
    ASIDE_GET = "aside_get", " flags=allow-oom", "ledger", "aside_misses";
    ASIDE_RENEW = "aside_renew", " flags=allow-oom", "ledger";
    ASIDE_CHECK = "aside_check", " flags=allow-oom", "ledger", "aside_misses";
    ASIDE_CHANGE = "aside_change", " flags=allow-oom", "ledger";
    ASIDE_EVICT = "aside_evict", " flags=allow-oom", "ledger";
    ASIDE_PURGE = "aside_purge", " flags=allow-oom", "ledger";
}

/// Always sent as text, so it has no prelude.
pub static ASIDE_FALLBACK: LazyLock<Script> = LazyLock::new(|| {
    without_prelude("aside_fallback", " flags=allow-oom", include_str!("lua/aside_fallback.lua"))
});
