//! A panic ends the process.
//!
//! Tokio would end only the task. Whatever waited for that task would then wait for ever, and
//! shared state could be left half changed, while the health check still passed. The protocol is
//! safe against a proxy that dies at any point, so dying is the safe answer.

use std::io::Write;

/// `EX_SOFTWARE` in sysexits.h.
const INTERNAL_ERROR: i32 = 70;

pub fn exit_on_panic() {
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        let _ = writeln!(
            std::io::stderr(),
            "error: exiting after a bug in throughline; please report it"
        );
        std::process::exit(INTERNAL_ERROR);
    }));
}
