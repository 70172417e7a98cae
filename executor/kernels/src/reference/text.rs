//! Operations on strings.

use std::io::Write;

use oarlock_ir::strings::{self, Strings, Writer};
use oarlock_ir::{DType, Scalar, Text};

use super::number::{Source, Target};
use super::{Prepared, kernel, unknown};
use crate::{Call, Error, Layout, Request};

#[deny(clippy::wildcard_enum_match_arm)]
pub fn prepare(request: &Request<'_>, text: &Text) -> Prepared {
    let x = request.operands[0].layout.clone();
    let result = request.results[0].clone();
    let width = result.shape.last().copied().unwrap_or(1);
    match text {
        Text::Lower => change_case(x, result, strings::lower, <[u8]>::make_ascii_lowercase),
        Text::Upper => change_case(x, result, strings::upper, <[u8]>::make_ascii_uppercase),
        Text::Format => format(x.dtype, width),
        &Text::Parse(dtype) => parse(x, dtype),
        Text::Split { delimiter, most_splits } => split(x, width, delimiter.clone(), *most_splits, Origin::Row),
        Text::Parts { delimiter, most_splits } => split(x, width, delimiter.clone(), *most_splits, Origin::Tensor),
        Text::Automaton => automaton(x),
        Text::Spans => spans(x),
        Text::Join(_) => join(request.operands[1].layout.shape.last().copied().unwrap_or(1), result),
        Text::Equal => equal([x, request.operands[1].layout.clone()], result),
        Text::Rank => rank(x),
        _ => Err(unknown(text.name())),
    }
}

/// The strings of an operand that has this layout.
pub fn operand<'a>(call: &Call<'a>, index: usize, layout: &Layout) -> Strings<'a> {
    Strings::new(layout.dtype, &layout.shape, call.input(index))
}

/// The strings of operand 0, which must be UTF-8.
fn texts<'a>(call: &Call<'a>, x: &Layout) -> impl Iterator<Item = Result<&'a str, Error>> + use<'a> {
    let text = |(position, row)| str::from_utf8(row).map_err(|_| Error(format!("string {position} is not UTF-8")));
    operand(call, 0, x).iter().enumerate().map(text)
}

fn too_narrow(result: &Layout) -> Error {
    Error(format!("the strings do not fit in {}{:?}", result.dtype, result.shape))
}

fn change_case(x: Layout, result: Layout, change: fn(char) -> char, change_ascii: fn(&mut [u8])) -> Prepared {
    kernel(0, move |call| {
        let mut writer = Writer::new(result.dtype, &result.shape, call.output(0));
        for text in texts(call, &x) {
            let text = text?;
            if text.is_ascii() {
                let copy = writer.extend(text.len()).ok_or_else(|| too_narrow(&result))?;
                copy.copy_from_slice(text.as_bytes());
                change_ascii(copy);
            } else {
                for character in text.chars().map(change) {
                    character.encode_utf8(writer.extend(character.len_utf8()).ok_or_else(|| too_narrow(&result))?);
                }
            }
            writer.end();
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
    fn without_zeros(digits: &[u8]) -> &[u8] {
        &digits[..digits.iter().rposition(|&digit| digit != b'0').map_or(0, |last| last + 1)]
    }
    if value.is_nan() {
        return row.write_all(b"NaN");
    }
    if value.is_sign_negative() {
        row.write_all(b"-")?;
    }
    if value.is_infinite() {
        return row.write_all(b"INF");
    }
    // Rounding is the slow part, so it is done once, as `D.DDDDDDDeN`, and the point is then moved.
    let mut scientific = [0; 16];
    write!(scientific.as_mut_slice(), "{:.7e}", value.abs())?;
    let exponent = str::from_utf8(strings::trimmed(&scientific[10..])).ok().and_then(|text| text.parse::<i32>().ok());
    let exponent = exponent.expect("a finite number has an exponent");
    scientific[1] = scientific[0];
    let digits = &scientific[1..9];
    if let -4..=-1 = exponent {
        row.write_all(&b"0.000"[..(1 - exponent) as usize])?;
        return row.write_all(without_zeros(digits));
    }
    let is_plain = (0..=7).contains(&exponent);
    let (whole, fraction) = digits.split_at(if is_plain { exponent as usize + 1 } else { 1 });
    row.write_all(whole)?;
    if let fraction @ [_, ..] = without_zeros(fraction) {
        row.write_all(b".")?;
        row.write_all(fraction)?;
    }
    if is_plain { Ok(()) } else { write!(row, "e{exponent:+03}") }
}

fn parse(x: Layout, dtype: DType) -> Prepared {
    kernel(0, move |call| {
        let mut target = Target::new(call, 0, dtype);
        for (position, text) in texts(call, &x).enumerate() {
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

/// What the start of a part counts from.
#[derive(Clone, Copy)]
enum Origin {
    Row,
    Tensor,
}

/// What stands before and after the first delimiter or, if that is empty, the first run of white space.
fn split_once<'a>(text: &'a str, delimiter: &str) -> Option<(&'a str, &'a str)> {
    /// Parts are short, and the standard search takes longer to set up than this many bytes take to compare at each place.
    const SHORT_DELIMITER: usize = 8;
    let bytes = text.as_bytes();
    match delimiter.as_bytes() {
        [] => {
            let printable = bytes.iter().position(|byte| !byte.is_ascii_graphic())?;
            // One space between words needs no decoding.
            if matches!(bytes[printable..], [b' ', next, ..] if next.is_ascii_graphic()) {
                return Some((&text[..printable], &text[printable + 1..]));
            }
            let start = printable + text[printable..].find(char::is_whitespace)?;
            Some((&text[..start], text[start..].trim_start()))
        }
        wanted @ [first, rest @ ..] if wanted.len() <= SHORT_DELIMITER => {
            let start = bytes.windows(wanted.len()).position(|here| here[0] == *first && here[1..].iter().eq(rest))?;
            Some((&text[..start], &text[start + wanted.len()..]))
        }
        _ => text.split_once(delimiter),
    }
}

/// Counts each string's parts, and gives the spans of the first `width`.
fn split(x: Layout, width: usize, delimiter: String, most_splits: Option<usize>, origin: Origin) -> Prepared {
    kernel(0, move |call| {
        let [starts, lengths, counts] = [0, 1, 2].map(|result| call.output::<i64>(result));
        starts.fill(0);
        lengths.fill(0);
        for (position, (text, parts)) in texts(call, &x).zip(counts).enumerate() {
            let text = text?;
            let first_byte = match origin {
                Origin::Row => text.as_ptr(),
                Origin::Tensor => call.input::<u8>(0).as_ptr(),
            };
            let mut found = 0;
            let mut rest =
                if delimiter.is_empty() { Some(text.trim()).filter(|all| !all.is_empty()) } else { Some(text) };
            while let Some(all) = rest {
                let halves = match most_splits {
                    Some(most) if found == most => None,
                    _ => split_once(all, &delimiter),
                };
                if found < width {
                    starts[position * width + found] = (all.as_ptr().addr() - first_byte.addr()) as i64;
                    lengths[position * width + found] = halves.map_or(all, |(first, _)| first).len() as i64;
                }
                (rest, found) = (halves.map(|(_, second)| second), found + 1);
            }
            *parts = found as i64;
        }
        Ok(())
    })
}

/// Most bytes leave the state as it is, as under `.*` or after a mismatch. Those are skipped in a loop of their own, whose
/// look-ups do not wait for each other.
fn automaton(x: Layout) -> Prepared {
    kernel(0, move |call| {
        let transitions = call.input::<u16>(1).as_chunks::<256>().0;
        for (last_state, text) in call.output::<u16>(0).iter_mut().zip(texts(call, &x)) {
            let mut state = 0_u16;
            let mut bytes = text?.as_bytes().iter();
            while bytes.len() > 0 {
                let Some(next) = transitions.get(usize::from(state)) else {
                    return Err(Error(format!("state {state} is not among the automaton's {}", transitions.len())));
                };
                state =
                    bytes.by_ref().map(|&byte| next[usize::from(byte)]).find(|&next| next != state).unwrap_or(state);
            }
            *last_state = state;
        }
        Ok(())
    })
}

fn spans(x: Layout) -> Prepared {
    kernel(0, move |call| {
        let strings = operand(call, 0, &x);
        let [starts, lengths] = [0, 1].map(|result| call.output::<i64>(result));
        for (position, (start, length)) in starts.iter_mut().zip(lengths).enumerate() {
            let span = strings.span(position);
            *start = span.start as i64;
            *length = span.len() as i64;
        }
        Ok(())
    })
}

/// Makes each string of so many spans.
fn join(parts: usize, result: Layout) -> Prepared {
    kernel(0, move |call| {
        let source = call.input::<u8>(0);
        let mut spans = call.input::<i64>(1).iter().zip(call.input::<i64>(2));
        let bytes_at = |start: i64, length: i64| source.get(start.try_into().ok()?..)?.get(..length.try_into().ok()?);
        let mut writer = Writer::new(result.dtype, &result.shape, call.output(0));
        for _ in 0..strings::count(&result.shape) {
            for (&start, &length) in spans.by_ref().take(parts) {
                let outside = || Error(format!("{length} bytes from {start} on are not among the {}", source.len()));
                let bytes: &[u8] = bytes_at(start, length).ok_or_else(outside)?;
                writer.extend(bytes.len()).ok_or_else(|| too_narrow(&result))?.copy_from_slice(bytes);
            }
            writer.end();
        }
        Ok(())
    })
}

/// Where the string at one position of a broadcast shape is among an operand's.
fn broadcast_position(mut position: usize, shape: &[usize], operand: &Layout) -> usize {
    if operand.shape[..operand.shape.len() - 1].iter().eq(shape) {
        return position;
    }
    let mut found = 0;
    let mut stride = 1;
    for (&size, &own) in shape.iter().rev().zip(operand.shape.iter().rev().skip(1)) {
        if own > 1 {
            found += position % size * stride;
        }
        position /= size;
        stride *= own;
    }
    found
}

fn equal(operands: [Layout; 2], result: Layout) -> Prepared {
    kernel(0, move |call| {
        let both = [0, 1].map(|index| operand(call, index, &operands[index]));
        for (position, is_equal) in call.output::<u8>(0).iter_mut().enumerate() {
            let [a, b] =
                [0, 1].map(|index| both[index].get(broadcast_position(position, &result.shape, &operands[index])));
            *is_equal = (a == b).into();
        }
        Ok(())
    })
}

/// Sorts the strings' spans, each beside its position.
fn rank(x: Layout) -> Prepared {
    let count = strings::count(&x.shape);
    kernel(count.saturating_mul(3), move |call| {
        let strings = operand(call, 0, &x);
        let bytes = call.input::<u8>(0);
        let entries = &mut call.scratch::<u64>().as_chunks_mut::<3>().0[..count];
        for (position, entry) in entries.iter_mut().enumerate() {
            let span = strings.span(position);
            *entry = [span.start, span.end, position].map(|number| number as u64);
        }
        let string = |&[start, end, _]: &[u64; 3]| &bytes[start as usize..end as usize];
        entries.sort_unstable_by_key(string);
        let ranks = call.output::<i64>(0);
        let mut rank = 0;
        for equals in entries.chunk_by(|a, b| string(a) == string(b)) {
            for &[.., position] in equals {
                ranks[position as usize] = rank;
            }
            rank += equals.len() as i64;
        }
        Ok(())
    })
}
