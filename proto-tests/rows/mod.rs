//! How rows become keys and values.

mod bad_maps;
mod conditions;
mod expiring;
mod grants;
mod keys;
mod settings;
mod shapes;

/// A `[[map]]` whose further settings are the `;`-separated lines of `rest`.
pub fn map(key: &str, table: &str, mode: &str, rest: &str) -> String {
    format!(
        "[[map]]\nkey = '{key}'\ntable = '{table}'\nmode = '{mode}'\n{}\n",
        rest.replace("; ", "\n")
    )
}

pub fn read_through(key: &str, table: &str, rest: &str) -> String {
    map(key, table, "read-through", rest)
}

pub fn write_through(key: &str, table: &str, rest: &str) -> String {
    map(key, table, "write-through", &format!("{rest}; on_del = 'delete-row'"))
}
