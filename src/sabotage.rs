//! Switches one rule of the protocol off, so that tests can prove that they would notice.
//! Without the `sabotage` feature, every rule always holds.

/// Whether the rule called `name` is in force.
#[inline(always)]
pub fn holds(name: &str) -> bool {
    static DISABLED: std::sync::LazyLock<Option<String>> =
        std::sync::LazyLock::new(|| std::env::var("TL_DISABLE_RULE").ok());
    !cfg!(feature = "sabotage") || DISABLED.as_deref() != Some(name)
}

/// Replaces each `holds('name')` in a Lua script with `true` or `false`.
pub fn script(source: &str) -> String {
    let mut parts = source.split("holds('");
    let mut script = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (rule, rest) = part.split_once("')").expect("a rule's name is closed");
        script += if holds(rule) { "true" } else { "false" };
        script += rest;
    }
    script
}
