//! Changes that keep a file well-formed, so that they reach past its parser.

use fastrand::Rng;
use prost::encoding::{decode_varint, encode_varint};

fn awkward(random: &mut Rng) -> i64 {
    let near = [0, 0, 0, 4, 1 << 15, 1 << 20, 1 << 31, 1 << 32, -1 << 31, 1 << 62, i64::MIN];
    near[random.usize(..near.len())].wrapping_add(random.i64(-3..=3))
}

/// Replaces one whole number in a text.
pub fn of_number(text: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let from = random.usize(..=text.len());
    let start = from + text[from..].iter().position(u8::is_ascii_digit).filter(|_| random.bool())?;
    let end = start + text[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    Some([&text[..start], awkward(random).to_string().as_bytes(), &text[end..]].concat())
}

/// A protobuf field: its key, and its value without any length.
fn field<'a>(rest: &mut &'a [u8]) -> Option<(u64, &'a [u8])> {
    let key = decode_varint(rest).ok().filter(|&key| key >= 8)?;
    let length = match key & 7 {
        0 => rest.iter().position(|&byte| byte < 0x80)? + 1,
        1 => 8,
        2 => decode_varint(rest).ok()?.try_into().ok()?,
        5 => 4,
        _ => return None,
    };
    Some((key, rest.split_off(..length)?))
}

/// Drops, repeats, swaps or changes one field of a protobuf message or of one inside it.
pub fn of_message(mut rest: &[u8], random: &mut Rng, depth: usize) -> Option<Vec<u8>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        fields.push(field(&mut rest).map(|(key, value)| (key, value.to_vec()))?);
    }
    let [some, other] = [random.choice(0..fields.len())?, random.usize(..fields.len())];
    // Near the root, nearly everything lies in the longest field.
    let at = if depth == 0 { (0..fields.len()).max_by_key(|&at| fields[at].1.len())? } else { some };
    let (key, value) = &mut fields[at];
    match (*key & 7, random.u8(..if depth < 2 { 30 } else { 10 })) {
        (_, 0) => drop(fields.remove(at)),
        (_, 1) => fields.insert(other, fields[at].clone()),
        (_, 2) => fields.swap(at, other),
        (0, _) => {
            value.clear();
            encode_varint(awkward(random).cast_unsigned(), value);
        }
        (2, _) => match (depth < 16).then(|| of_message(value, random, depth + 1)).flatten() {
            Some(inner) => *value = inner,
            None if value.len().is_multiple_of(8) => {
                *random.choice(value.as_chunks_mut().0)? = awkward(random).to_le_bytes();
            }
            None => *random.choice(value)? ^= 1 << random.u8(..3),
        },
        (5, _) => *value = random.choice([0.0, -1.0, 1e-30, 1e30, f32::INFINITY, f32::NAN])?.to_le_bytes().into(),
        _ => *random.choice(value)? ^= 1 << random.u8(..3),
    }
    let mut bytes = Vec::new();
    for (key, value) in fields {
        encode_varint(key, &mut bytes);
        if key & 7 == 2 {
            encode_varint(value.len() as u64, &mut bytes);
        }
        bytes.extend(value);
    }
    Some(bytes)
}
