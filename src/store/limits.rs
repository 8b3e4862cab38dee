//! How much one script call may carry.

use std::ops::Range;

/// Lua unpacks at most 8,000 values at once, and a key may need two.
pub const MAX_KEYS: usize = 3000;

/// Redis serves nobody else while a script stores, so one call carries about this much at most.
const MAX_CALL_BYTES: usize = 4 << 20;

/// Divides keys among calls, given the size of the copy that goes with each.
pub fn split_into_calls(sizes: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let (mut calls, mut bytes) = (Vec::<Range<usize>>::new(), 0);
    for (place, size) in sizes.enumerate() {
        bytes += size;
        match calls.last_mut() {
            Some(call) if call.len() < MAX_KEYS && bytes <= MAX_CALL_BYTES => call.end += 1,
            _ => {
                calls.push(place..place + 1);
                bytes = size;
            }
        }
    }
    calls
}
