//! The scripts in `lua`.

use crate::store::scripts::scripts;

scripts! {
    SWEEP = "sweep", " flags=allow-oom";
    INVALIDATE = "invalidate", " flags=allow-oom", "lease";
    RECORD = "record", " flags=allow-oom", "lease";
    SUCCEED = "succeed", " flags=allow-oom", "lease";
}
