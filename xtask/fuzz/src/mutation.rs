//! Changes that keep a file well-formed, so that they reach past its parser.

use fastrand::Rng;
use prost::encoding::{decode_varint, encode_varint};

fn awkward(random: &mut Rng) -> i64 {
    let near = [0, 0, 0, 4, 4, 12, 20, 1 << 15, 1 << 20, 1 << 31, 1 << 32, -1 << 31, 1 << 62, i64::MIN];
    near[random.usize(..near.len())].wrapping_add(random.i64(-3..=3))
}

/// Words of the text form and of Paddle's JSON that can stand for one another.
const KINDS: [&str; 7] = [
    "f32 f64 f16 bf16 i8 i32 i64 u8 u64 bool char i4 f8e5m2",
    "t_f32 t_f64 t_f16 t_bf16 t_i8 t_i32 t_i64 t_ui8 t_bool",
    "true false",
    "add sub mul div rem mod pow min max less equal and shift_left matmul sum mean product average arg_max",
    "reshape expand tile squeeze unsqueeze reduce cum_sum non_zero lookup trees couple gather gather_elements",
    "nearest linear cubic half_pixel align_corners asymmetric tf_crop_and_resize",
    "constant reflect edge wrap same_upper same_lower",
];

/// Replaces one whole number or known word in a text, either once or wherever it stands.
pub fn of_text(text: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_%".contains(byte);
    let pieces = Vec::from_iter(text.chunk_by(|a, b| is_word(a) == is_word(b)));
    let replacement = |piece: &[u8], random: &mut Rng| {
        if piece.iter().all(u8::is_ascii_digit) {
            return Some(if random.u8(..16) == 0 { "?".into() } else { awkward(random).to_string() });
        }
        let kind = KINDS.iter().find(|kind| kind.split(' ').any(|word| word.as_bytes() == piece))?;
        random.choice(Vec::from_iter(kind.split(' '))).map(String::from)
    };
    let (at, new) = (0..32).find_map(|_| {
        let at = random.choice(0..pieces.len())?;
        Some((at, replacement(pieces[at], random)?))
    })?;
    let everywhere = random.u8(..3) == 0;
    let changed = pieces
        .iter()
        .enumerate()
        .map(|(place, &piece)| if place == at || (everywhere && piece == pieces[at]) { new.as_bytes() } else { piece });
    Some(changed.flatten().copied().collect())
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
