//! Switches one rule of the protocol off, so that tests can prove that they would notice.
//! Without the `sabotage` feature, every rule always holds.

/// Whether the rule called `name` is in force.
#[inline(always)]
pub fn holds(name: &str) -> bool {
    static DISABLED: std::sync::LazyLock<Option<String>> =
        std::sync::LazyLock::new(|| std::env::var("TL_DISABLE_RULE").ok());
    !cfg!(feature = "sabotage") || DISABLED.as_deref() != Some(name)
}

/// Takes the disabled rule out of a Lua script.
pub fn script(source: String) -> String {
    if !cfg!(feature = "sabotage") {
        return source;
    }
    const EDITS: [(&str, &str, &str); 11] = [
        (
            "intent",
            "local guards = read_guards()\nfor i, key in ipairs(keys) do\n  local others = intents_of",
            "local guards = read_guards()\nfor i, key in ipairs({}) do\n  local others = intents_of",
        ),
        ("overlap", "others == '' and alone or NO_TOKEN .. others", "alone .. others"),
        ("writer-cas", "holds_token = token_of(guard) == token", "holds_token = true"),
        (
            "reader-cas",
            "holds_token = token_of(guards[i]) == sub(tokens, 16 * i - 15, 16 * i)",
            "holds_token = intents_of(guards[i]) == ''",
        ),
        (
            "redis-identity",
            "local function redis_identity()",
            "local function redis_identity() do return '' end",
        ),
        ("redis-identity", " and step == last_step", ""),
        ("shared-load", "sub(guard, 1, 1) == 'r'", "false"),
        ("aside-suspects", "if record.open > 0 and record.open_until > at", "if false"),
        ("aside-cap", "now + life, latest_deadline(record))", "now + life, NEVER)"),
        ("epoch", "call('HGET', TRUST, 'epoch') == epoch", "true"),
        ("aside-doubt", "latest_deadline(record) < NEVER", "false"),
    ];
    let edits = EDITS.iter().filter(|(rule, ..)| !holds(rule));
    edits.fold(source, |source, (_, from, to)| source.replace(from, to))
}
