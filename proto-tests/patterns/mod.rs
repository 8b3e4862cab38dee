//! Which keys a pattern takes, and when its claim on them ends.
