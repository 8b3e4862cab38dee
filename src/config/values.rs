//! Parsers for single values. Each error says what to write instead.

use std::time::Duration;

use bytesize::ByteSize;

/// Far beyond any use, and small enough that adding it to a clock cannot overflow.
const LONGEST_DURATION: Duration = Duration::from_hours(24 * 3650);

pub fn text(text: &str) -> Result<String, String> {
    if text.trim().is_empty() || text.contains('\0') {
        return Err("is blank or holds a NUL; give it a value or remove it".to_owned());
    }
    Ok(text.to_owned())
}

pub fn boolean(text: &str) -> Result<bool, String> {
    one_of(text, &[("true", true), ("false", false)])
}

pub fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    choices.iter().find(|(name, _)| *name == text).map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("{text:?} is not known; use one of: {}", names.join(", "))
    })
}

pub fn count_up_to(most: usize) -> impl Fn(&str) -> Result<usize, String> {
    move |text| {
        let count = text.parse().ok().filter(|count| (1..=most).contains(count));
        count.ok_or_else(|| format!("{text:?} will not do; use a whole number from 1 to {most}"))
    }
}

pub fn duration_from(least: Duration) -> impl Fn(&str) -> Result<Duration, String> {
    move |text| match humantime::parse_duration(text) {
        Err(_) => Err(format!("{text:?} is not a duration; write it like \"500ms\" or \"2s\"")),
        Ok(duration) if duration < least => {
            Err(format!("{text:?} is too short; use at least \"{least:?}\""))
        }
        Ok(duration) if duration > LONGEST_DURATION => {
            Err(format!("{text:?} is too long; use at most \"3650d\""))
        }
        Ok(duration) => Ok(duration),
    }
}

/// Redis and Postgres count in milliseconds, and both give zero a meaning of its own.
pub fn duration(text: &str) -> Result<Duration, String> {
    duration_from(Duration::from_millis(1))(text)
}

pub fn size(text: &str) -> Result<u64, String> {
    let size = text.parse::<ByteSize>().ok().filter(|&size| size <= ByteSize::tib(1));
    size.map(|size| size.as_u64())
        .ok_or_else(|| format!("{text:?} is not a size up to 1TiB; write it like \"64MiB\""))
}

pub fn buffer_size(text: &str) -> Result<usize, String> {
    match size(text)? {
        ..1024 => Err(format!("{text:?} is too small; use at least \"1KiB\"")),
        bytes => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
    }
}

pub fn host_and_port(text: &str) -> Result<String, String> {
    match super::url::host_and_port(text) {
        Ok((host, Some(_))) if !host.is_empty() && !host.contains('/') => Ok(text.to_owned()),
        _ => Err(format!("{text:?} is not an address; write it like \"127.0.0.1:6380\"")),
    }
}
