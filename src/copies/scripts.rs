//! The scripts in `lua`.

use crate::store::scripts::scripts;

// What only drops must run when Redis is out of memory. What stores must not, so `fill` and
// `finish` each have a twin that is called with no copies.
scripts! {
    ACQUIRE = "acquire", " flags=allow-oom";
    FILL = "fill", "";
    GIVE_BACK = "fill", " flags=allow-oom";
    BEGIN = "begin", " flags=allow-oom";
    FINISH = "finish", "";
    FINISH_BY_DROPPING = "finish", " flags=allow-oom";
    EVICT = "evict", " flags=allow-oom";
    WATCH = "watch", " flags=allow-oom";
    END_WATCHES = "end_watches", " flags=allow-oom";
}
