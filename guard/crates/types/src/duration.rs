//! Lengths of time as people write them.

use std::time::Duration;

use humantime::DurationError;

/// Five terms of so many years fit in [`MAX_LENGTH`], and their sum fits in a `Duration`.
const MAX_DIGITS: usize = 11;
const MAX_LENGTH: usize = 64;

/// Reads a time such as `1h 30m`. humantime itself panics on one of exactly 2^64 seconds.
pub fn parse(text: &str) -> Result<Duration, DurationError> {
    // It passes over blanks inside a number.
    let terms = text.split(|c: char| !c.is_ascii_digit() && !c.is_whitespace());
    let mut digits = terms.map(|term| term.bytes().filter(u8::is_ascii_digit).count());
    match text.len() > MAX_LENGTH || digits.any(|count| count > MAX_DIGITS) {
        true => Err(DurationError::NumberOverflow),
        false => humantime::parse_duration(text),
    }
}
