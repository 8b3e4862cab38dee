//! The arithmetic of INCRBYFLOAT. Redis uses the 80-bit floats of x86, whose digits differ from
//! those of `f64`, so this does exact integer arithmetic and rounds as they do.

use bytes::Bytes;
use num_bigint::{BigInt, BigUint, Sign};

pub const NOT_A_FLOAT: &str = "ERR value is not a valid float";

/// Every finite value is a whole number of 2^-16445, and below 2^16384.
const FRACTION_BITS: u64 = 16445;
const MAX_BITS: u64 = FRACTION_BITS + 16384;
const PRECISION: u64 = 64;
const DECIMALS: usize = 17;
/// Redis's limit on a number's text.
const MAX_TEXT: usize = 5 * 1024;
/// No text within that limit brings a larger exponent back into range.
const MAX_EXPONENT: u32 = 40_000;

pub enum Float {
    Finite(BigInt),
    Infinite,
}

impl Float {
    /// Accepts what C's `strtold` does, less NaN, spaces, overflow and underflow.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok().filter(|text| text.len() < MAX_TEXT)?;
        let sign = if text.starts_with('-') { Sign::Minus } else { Sign::Plus };
        let text = text.strip_prefix(['-', '+']).unwrap_or(text).to_ascii_lowercase();
        if text == "inf" || text == "infinity" {
            return Some(Self::Infinite);
        }
        let (text, radix, marker, base, exponent_per_digit) = match text.strip_prefix("0x") {
            Some(hex) => (hex, 16, 'p', 2u8, 4),
            None => (text.as_str(), 10, 'e', 10, 1),
        };
        let (number, exponent) = text.split_once(marker).unwrap_or((text, "0"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = [whole, fraction].concat();
        if !digits.chars().all(|digit| digit.is_digit(radix)) {
            return None;
        }
        let digits = BigUint::parse_bytes(digits.as_bytes(), radix)?;
        let exponent = exponent.parse::<i32>().ok()?;
        let exponent = exponent.saturating_sub(fraction.len() as i32 * exponent_per_digit);
        if digits == BigUint::ZERO {
            return Some(Self::Finite(BigInt::ZERO));
        }
        let power = |exponent: i32| match exponent.max(0).unsigned_abs() {
            exponent @ ..=MAX_EXPONENT => Some(BigUint::from(base).pow(exponent)),
            _ => None,
        };
        let numerator = (digits * power(exponent)?) << FRACTION_BITS;
        let units = nearest_float(numerator, power(exponent.saturating_neg())?)?;
        (units != BigUint::ZERO).then(|| Self::Finite(BigInt::from_biguint(sign, units)))
    }

    /// The sum, to 17 decimal places and without trailing zeros.
    pub fn sum_as_text(self, other: Self) -> Result<Bytes, &'static str> {
        const NOT_FINITE: &str = "ERR increment would produce NaN or Infinity";
        let (Self::Finite(left), Self::Finite(right)) = (self, other) else {
            return Err(NOT_FINITE);
        };
        let (sign, units) = (left + right).into_parts();
        let units = nearest_float(units, 1u8.into()).ok_or(NOT_FINITE)?;
        let scaled = units * 10u64.pow(DECIMALS as u32);
        let digits = divide_rounding(scaled, BigUint::from(1u8) << FRACTION_BITS);
        let minus = if sign == Sign::Minus && digits != BigUint::ZERO { "-" } else { "" };
        let mut text = format!("{minus}{digits:0width$}", width = DECIMALS + 1);
        text.insert(text.len() - DECIMALS, '.');
        Ok(text.trim_end_matches('0').trim_end_matches('.').to_owned().into())
    }
}

/// The quotient, rounded to the float's precision, unless it overflows.
fn nearest_float(numerator: BigUint, denominator: BigUint) -> Option<BigUint> {
    let excess = (&numerator / &denominator).bits().saturating_sub(PRECISION);
    let rounded = divide_rounding(numerator, denominator << excess) << excess;
    (rounded.bits() <= MAX_BITS).then_some(rounded)
}

/// Rounds to the nearest, and a tie to the even neighbour.
fn divide_rounding(numerator: BigUint, denominator: BigUint) -> BigUint {
    let quotient = &numerator / &denominator;
    let twice_remainder = (numerator - &quotient * &denominator) << 1;
    let up = twice_remainder > denominator || (twice_remainder == denominator && quotient.bit(0));
    quotient + u8::from(up)
}
