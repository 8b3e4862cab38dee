//! Exact arithmetic on numbers as Redis and Postgres spell them. No I/O.

use bytes::Bytes;
use num_bigint::{BigInt, Sign};

/// Redis's limits on a float, which also bound the work here.
const MAX_TEXT: usize = 5 * 1024;
const MAX_EXPONENT: u32 = 5000;

/// `digits` times ten to the `exponent`.
struct Decimal {
    digits: BigInt,
    exponent: i32,
}

/// `current + (to - from)`, or `None` if one of them is not a number.
pub fn add_difference(current: &Bytes, from: &Bytes, to: &Bytes) -> Option<Bytes> {
    if current == from {
        return Some(to.clone());
    }
    let context = [Decimal::parse(current)?, Decimal::parse(from)?, Decimal::parse(to)?];
    let places = context.iter().map(|term| -term.exponent).fold(0, i32::max);
    let [current, from, to] = context
        .map(|term| term.digits * BigInt::from(10).pow((term.exponent + places).unsigned_abs()));
    Some(spell(current + to - from, places as usize).into())
}

impl Decimal {
    fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok().filter(|text| text.len() < MAX_TEXT)?;
        let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let exponent = exponent.parse::<i32>().ok().filter(|e| e.unsigned_abs() <= MAX_EXPONENT)?;
        let sign = if number.starts_with('-') { Sign::Minus } else { Sign::Plus };
        let number = number.strip_prefix(['-', '+']).unwrap_or(number);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = [whole, fraction].concat();
        if !digits.bytes().all(|digit| digit.is_ascii_digit()) {
            return None;
        }
        let digits = BigInt::from_biguint(sign, digits.parse().ok()?);
        Some(Self { digits, exponent: exponent - fraction.len() as i32 })
    }
}

/// With no trailing zeros, so that a whole number suits an integer column.
fn spell(digits: BigInt, places: usize) -> String {
    let minus = if digits.sign() == Sign::Minus { "-" } else { "" };
    let mut text = format!("{minus}{:0width$}", digits.magnitude(), width = places + 1);
    text.insert(text.len() - places, '.');
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn differences_are_added_exactly() {
        for (current, from, to, sum) in [
            ("10", "0", "90", Some("100")),
            ("-1", "0", "1", Some("0")),
            ("10.00", "0.00", "0.1", Some("10.1")),
            ("0.1", "1", "0.85", Some("-0.05")),
            ("1e+20", "1.5e-3", "1", Some("100000000000000000000.9985")),
            ("9223372036854775807", "0", "1", Some("9223372036854775808")),
            ("0x10", "0x10", "17", Some("17")),
            ("NaN", "0", "1", None),
            ("", "0", "1", None),
            ("1_0", "0", "1", None),
            ("1e999999999", "0", "1", None),
        ] {
            let result = add_difference(&current.into(), &from.into(), &to.into());
            assert_eq!(result, sum.map(Bytes::from), "{current} + {to} - {from}");
        }
    }
}
