//! How many of a client's commands run at once, so that their replies fit in its share of memory.

/// A longer pipeline gains little from sharing a connection, and borrows one.
pub const MAX_SHARED_PIPELINE: usize = 16;
const FIRST_WINDOW: usize = 32;
const MAX_WINDOW: usize = 1024;
const MAX_RUN_BYTES: usize = 2 * 1024 * 1024;

/// It shrinks when replies are large, and grows again when they are small.
///
/// The sizes here spend half of `limits.max_reply_buffer`. The rest is left for buffers as they
/// grow, and for what the allocator has yet to give back.
pub struct Window {
    commands: usize,
    max_reply_buffer: usize,
}

impl Window {
    pub fn new(max_reply_buffer: usize) -> Self {
        Self { commands: FIRST_WINDOW, max_reply_buffer }
    }

    pub fn commands(&self) -> usize {
        self.commands
    }

    pub fn had_large_replies(&self) -> bool {
        self.commands < MAX_SHARED_PIPELINE
    }

    /// No command starts while this much output waits for the client.
    pub fn max_unread_bytes(&self) -> usize {
        self.max_reply_buffer.div_ceil(4)
    }

    /// Replies are taken from Redis in parts of this size. A part is in memory twice for a moment.
    pub fn part_bytes(&self) -> usize {
        2 * self.run_bytes()
    }

    /// Sizes the next run by the replies to the last one.
    pub fn adjust(&mut self, commands: usize, reply_bytes: usize) {
        let widest = self.commands.max(commands * 2).clamp(MAX_SHARED_PIPELINE, MAX_WINDOW);
        let bytes_per_reply = (reply_bytes / commands).max(1);
        self.commands = (self.run_bytes() / bytes_per_reply).clamp(1, widest);
    }

    /// What the replies to one run should come to.
    fn run_bytes(&self) -> usize {
        MAX_RUN_BYTES.min(self.max_reply_buffer / 16)
    }
}
