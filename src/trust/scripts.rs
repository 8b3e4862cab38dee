//! The scripts in `lua`.

use crate::store::scripts::scripts;

scripts! {
    ROSTER = "roster", " flags=allow-oom";
    STATUS = "status", " flags=no-writes";
    TOUCH = "touch", " flags=allow-oom";
}
