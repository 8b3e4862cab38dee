//! The scripts in `lua`.

use crate::store::scripts::scripts;

scripts! {
    STATUS = "status", " flags=no-writes";
    TOUCH = "touch", " flags=allow-oom";
}
