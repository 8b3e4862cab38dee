//! The scripts in `lua`.

use crate::store::scripts::scripts;

scripts! {
    SWEEP = "sweep", " flags=allow-oom";
    INVALIDATE = "invalidate", " flags=allow-oom", "leadership";
    RECORD = "record", " flags=allow-oom", "leadership";
    SUCCEED = "succeed", " flags=allow-oom", "leadership";
}
