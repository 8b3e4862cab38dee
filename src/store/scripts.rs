//! Puts each Lua script together from its files.

use crate::redis::Script;
use crate::sabotage;

/// Declares scripts by their files in the `lua` folder beside the caller: a name, flags, and the
/// files that go between the prelude and the script.
macro_rules! scripts {
    ($($script:ident = $name:literal, $flags:literal $(, $extra:literal)*;)*) => {$(
        pub static $script: std::sync::LazyLock<$crate::redis::Script> = std::sync::LazyLock::new(|| {
            let source = concat!(
                $(include_str!(concat!("lua/", $extra, ".lua")),)*
                include_str!(concat!("lua/", $name, ".lua")),
            );
            $crate::store::scripts::script($name, $flags, source)
        });
    )*};
}
pub(crate) use scripts;

pub fn script(name: &'static str, flags: &str, source: &str) -> Script {
    without_prelude(name, flags, &[include_str!("lua/prelude.lua"), source].concat())
}

pub fn without_prelude(name: &'static str, flags: &str, source: &str) -> Script {
    let source = sabotage::script(&[include_str!("lua/arguments.lua"), source].concat());
    let more = if flags.is_empty() { " flags=" } else { "," };
    let adapter = include_str!("lua/cluster.lua");
    let clustered = format!("#!lua{flags}{more}allow-cross-slot-keys\n{adapter}{source}");
    Script::new(name, format!("#!lua{flags}\n{source}"), clustered)
}
