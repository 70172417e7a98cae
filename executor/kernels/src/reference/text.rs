//! Operations on strings.

use std::io::Write;

use oarlock_ir::{DType, Scalar, Text, strings};

use super::number::{Source, Target};
use super::{Prepared, kernel, unknown};
use crate::{Call, Error, Request};

#[deny(clippy::wildcard_enum_match_arm)]
pub fn prepare(request: &Request<'_>, text: &Text) -> Prepared {
    let x = request.operands[0].layout;
    let count = strings::count(&x.shape);
    let width = request.results[0].shape.last().copied().unwrap_or(1);
    match text {
        Text::Lower => change_case(count, width, strings::lower),
        Text::Upper => change_case(count, width, strings::upper),
        Text::Format => format(x.dtype, width),
        &Text::Parse(dtype) => parse(count, dtype),
        Text::Split { delimiter, most_splits } => split(count, width, delimiter.clone(), *most_splits),
        Text::Automaton => automaton(count),
        _ => Err(unknown(text.name())),
    }
}

/// The strings of operand 0.
fn texts<'a>(call: &Call<'a>, count: usize) -> impl Iterator<Item = Result<&'a str, Error>> + use<'a> {
    let text = |(position, row)| str::from_utf8(row).map_err(|_| Error(format!("string {position} is not UTF-8")));
    strings::rows(call.input(0), count).enumerate().map(text)
}

fn change_case(count: usize, width: usize, change: fn(char) -> char) -> Prepared {
    kernel(0, move |call| {
        for (row, text) in call.output::<u8>(0).chunks_exact_mut(width).zip(texts(call, count)) {
            let end =
                text?.chars().fold(0, |end, character| end + change(character).encode_utf8(&mut row[end..]).len());
            row[end..].fill(0);
        }
        Ok(())
    })
}

fn format(dtype: DType, width: usize) -> Prepared {
    kernel(0, move |call| {
        let source = Source::new(call, 0, dtype);
        for (mut row, element) in call.output::<u8>(0).chunks_exact_mut(width).zip(source.bytes.chunks(dtype.size())) {
            row.fill(0);
            match dtype.read(element) {
                Scalar::Int(value) if dtype == DType::U64 => write!(row, "{}", value.cast_unsigned()),
                Scalar::Int(value) => write!(row, "{value}"),
                value => write_float(row, value.to_f64()),
            }
            .expect("a row holds any number");
        }
        Ok(())
    })
}

/// Eight significant digits without trailing zeros, and an exponent only if it is below -4 or above 7.
fn write_float(mut row: &mut [u8], value: f64) -> std::io::Result<()> {
    fn written<'a>(buffer: &'a mut [u8; 24], text: std::fmt::Arguments<'_>) -> std::io::Result<&'a str> {
        buffer.as_mut_slice().write_fmt(text)?;
        Ok(str::from_utf8(strings::trimmed(buffer)).unwrap_or_default())
    }
    fn shortened(digits: &str) -> &str {
        if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { digits }
    }
    let [scientific, plain] = &mut [[0; 24]; 2];
    let parts = written(scientific, format_args!("{value:.7e}"))?.split_once('e');
    match parts.and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        None if value.is_nan() => write!(row, "NaN"),
        None => write!(row, "{}", if value < 0.0 { "-INF" } else { "INF" }),
        Some((_, exponent @ -4..=7)) => {
            let decimals = (7 - exponent) as usize;
            write!(row, "{}", shortened(written(plain, format_args!("{value:.decimals$}"))?))
        }
        Some((digits, exponent)) => write!(row, "{}e{exponent:+03}", shortened(digits)),
    }
}

fn parse(count: usize, dtype: DType) -> Prepared {
    kernel(0, move |call| {
        let mut target = Target::new(call, 0, dtype);
        for (position, text) in texts(call, count).enumerate() {
            let text = text?.trim();
            match (text.parse::<i64>(), text.parse::<u64>(), text.parse::<f64>()) {
                (Ok(whole), ..) if !dtype.has_fractions() => target.set(position, whole),
                (_, Ok(whole), _) if !dtype.has_fractions() => target.set(position, whole),
                (.., Ok(value)) => target.set(position, value),
                _ => return Err(Error(format!("string {position}, {:?}, is not a number", format!("{text:.40}")))),
            }
        }
        Ok(())
    })
}

fn split(count: usize, width: usize, delimiter: String, most_splits: Option<usize>) -> Prepared {
    kernel(0, move |call| {
        let [starts, lengths, counts] = [0, 1, 2].map(|result| call.output::<i64>(result));
        starts.fill(0);
        lengths.fill(0);
        for (position, (text, parts)) in texts(call, count).zip(counts).enumerate() {
            let text = text?;
            let mut found = 0;
            let mut rest =
                if delimiter.is_empty() { Some(text.trim()).filter(|all| !all.is_empty()) } else { Some(text) };
            while let Some(all) = rest {
                let halves = match most_splits {
                    Some(most) if found == most => None,
                    _ if delimiter.is_empty() => all.split_once(char::is_whitespace).map(|(a, b)| (a, b.trim_start())),
                    _ => all.split_once(&delimiter),
                };
                starts[position * width + found] = (all.as_ptr().addr() - text.as_ptr().addr()) as i64;
                lengths[position * width + found] = halves.map_or(all, |(first, _)| first).len() as i64;
                (rest, found) = (halves.map(|(_, second)| second), found + 1);
            }
            *parts = found as i64;
        }
        Ok(())
    })
}

fn automaton(count: usize) -> Prepared {
    kernel(0, move |call| {
        let transitions = call.input::<u16>(1).as_chunks::<256>().0;
        let step = |state: u16, byte: u8| match transitions.get(usize::from(state)) {
            Some(next) => Ok(next[usize::from(byte)]),
            None => Err(Error(format!("state {state} is not among the automaton's {}", transitions.len()))),
        };
        for (state, text) in call.output::<u16>(0).iter_mut().zip(texts(call, count)) {
            *state = text?.bytes().try_fold(0, step)?;
        }
        Ok(())
    })
}
