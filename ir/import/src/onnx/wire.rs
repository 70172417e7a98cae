//! Walks an ONNX file in protobuf's wire format, to change its tensors without reading their elements.
//!
//! A message is a run of fields, each a tag and then a number or a counted run of bytes. So a walk can step over
//! whatever it has no interest in, and needs no more of the schema than the ways that lead to tensors. What it makes is
//! a [`Splice`]: new bytes for what has changed, and ranges of the file for all the rest.

use std::io::Write;
use std::ops::Range;

use oarlock_ir::WeightFile;

use crate::ErrorKind;
use crate::error::{Result, invalid};
use crate::files::Reader;

/// How deep messages may nest, which is the limit of `prost` too.
const MOST_DEPTH: usize = 100;
/// The longest varint.
const MOST_VARINT_BYTES: u64 = 10;
/// How much is copied at a time: enough that system calls cost little, and within a core's own cache.
const CHUNK_BYTES: u64 = 256 << 10;
/// The wire type of a counted run of bytes.
const COUNTED: u64 = 2;

/// The messages that are or can hold tensors.
#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
    Tensor,
}

impl Message {
    /// What the field with this tag holds, if it is one of these. The tags are those of `onnx.proto`.
    fn child(self, tag: u32) -> Option<Self> {
        match (self, tag) {
            (Self::Model, 7) | (Self::Attribute, 6 | 11) => Some(Self::Graph),
            (Self::Model, 25) => Some(Self::Function),
            (Self::Graph, 1) | (Self::Function, 7) => Some(Self::Node),
            (Self::Node, 5) | (Self::Function, 11) => Some(Self::Attribute),
            (Self::Graph, 15) | (Self::Attribute, 22 | 23) => Some(Self::SparseTensor),
            (Self::Graph, 5) | (Self::Attribute, 5 | 10) | (Self::SparseTensor, 1 | 2) => Some(Self::Tensor),
            _ => None,
        }
    }
}

/// Where one field lies in the file.
pub struct Field {
    pub tag: u32,
    /// All of it, from its tag on.
    pub whole: Range<u64>,
    /// The bytes that it holds, unless it is a number.
    pub content: Option<Range<u64>>,
}

fn truncated(file: &WeightFile) -> ErrorKind {
    invalid!("the file is truncated after {} bytes; download or copy it again", file.length())
}

fn damaged(position: u64) -> ErrorKind {
    invalid!("it is not an ONNX model, or it is damaged (at byte {position})")
}

/// The error for a field at `position` that would end at `end`, past the end of its message.
fn overrun(reader: &mut Reader, position: u64, end: u64) -> ErrorKind {
    // Writers put the fields in order, so a model starts with the tag of its IR version, and a tensor with that of its
    // sizes, which is the same.
    let starts_as_model = matches!(reader.bytes(0..1), Ok([0x08]));
    if starts_as_model && end > reader.file.length() { truncated(reader.file) } else { damaged(position) }
}

fn take_varint(reader: &mut Reader, rest: &mut Range<u64>) -> Result<u64> {
    let end = rest.end.min(rest.start + MOST_VARINT_BYTES);
    let mut value = 0;
    for (index, byte) in reader.bytes(rest.start..end)?.iter().enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte & 0x80 == 0 {
            rest.start += index as u64 + 1;
            return Ok(value);
        }
    }
    Err(overrun(reader, rest.start, end + 1))
}

/// Takes the next field off `rest`, which is what is left of a message.
pub fn take_field(reader: &mut Reader, rest: &mut Range<u64>) -> Result<Option<Field>> {
    if rest.is_empty() {
        return Ok(None);
    }
    let start = rest.start;
    let key = take_varint(reader, rest)?;
    let tag = u32::try_from(key >> 3).ok().filter(|&tag| tag > 0).ok_or_else(|| damaged(start))?;
    let wire_type = key & 7;
    let length = match wire_type {
        0 => take_varint(reader, rest).map(|_| 0)?,
        1 => 8,
        COUNTED => take_varint(reader, rest)?,
        5 => 4,
        _ => return Err(damaged(start)),
    };
    let content = rest.start..rest.start.saturating_add(length);
    if content.end > rest.end {
        return Err(overrun(reader, start, content.end));
    }
    rest.start = content.end;
    Ok(Some(Field { tag, whole: start..content.end, content: (wire_type == COUNTED).then_some(content) }))
}

enum Piece {
    New(Vec<u8>),
    /// A range of the file that is being walked.
    Kept(Range<u64>),
    /// A range of another file.
    Other(WeightFile, Range<u64>),
}

/// Bytes, most of which are still in their files.
#[derive(Default)]
pub struct Splice {
    pieces: Vec<Piece>,
    length: u64,
}

impl Splice {
    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn push_new(&mut self, bytes: Vec<u8>) {
        self.length += bytes.len() as u64;
        self.pieces.push(Piece::New(bytes));
    }

    /// Adds a range of the file that is being walked.
    pub fn push_kept(&mut self, range: Range<u64>) {
        self.length += range.end - range.start;
        match self.pieces.last_mut() {
            Some(Piece::Kept(last)) if last.end == range.start => last.end = range.end,
            _ => self.pieces.push(Piece::Kept(range)),
        }
    }

    /// Adds a range of another file.
    pub fn push_other(&mut self, file: WeightFile, range: Range<u64>) {
        self.length += range.end - range.start;
        self.pieces.push(Piece::Other(file, range));
    }

    /// Adds a field that holds these bytes.
    pub fn push_field(&mut self, tag: u32, content: Self) {
        let mut header = Vec::new();
        for mut number in [u64::from(tag) << 3 | COUNTED, content.length] {
            while number >= 0x80 {
                header.push(number as u8 | 0x80);
                number >>= 7;
            }
            header.push(number as u8);
        }
        self.push_new(header);
        self.length += content.length;
        self.pieces.extend(content.pieces);
    }

    /// Writes the bytes. `walked` is the file that the kept ranges are in.
    pub fn write_to(&self, walked: &WeightFile, output: &mut impl Write) -> Result<()> {
        let mut buffer = vec![0; self.length.min(CHUNK_BYTES) as usize];
        for piece in &self.pieces {
            let (file, range) = match piece {
                Piece::New(bytes) => {
                    output.write_all(bytes)?;
                    continue;
                }
                Piece::Kept(range) => (walked, range),
                Piece::Other(file, range) => (file, range),
            };
            for start in range.clone().step_by(CHUNK_BYTES as usize) {
                let chunk = &mut buffer[..(range.end - start).min(CHUNK_BYTES) as usize];
                file.read_at(start, chunk)?;
                output.write_all(chunk)?;
            }
        }
        Ok(())
    }
}

/// The model in `file`, with each tensor of more than `least_bytes` as `edit` makes it. That is given the range of the
/// tensor's fields.
pub fn edit_tensors(
    file: &WeightFile,
    least_bytes: u64,
    edit: impl FnMut(&mut Reader, Range<u64>) -> Result<Splice>,
) -> Result<Splice> {
    Walk { reader: Reader::new(file), least_bytes, edit }.message(Message::Model, 0..file.length(), 0)
}

struct Walk<'a, Edit> {
    reader: Reader<'a>,
    least_bytes: u64,
    edit: Edit,
}

impl<Edit: FnMut(&mut Reader, Range<u64>) -> Result<Splice>> Walk<'_, Edit> {
    fn message(&mut self, message: Message, mut rest: Range<u64>, depth: usize) -> Result<Splice> {
        if depth > MOST_DEPTH {
            return Err(invalid!("its messages nest deeper than the limit of {MOST_DEPTH}"));
        }
        if message == Message::Tensor {
            return (self.edit)(&mut self.reader, rest);
        }
        let mut splice = Splice::default();
        while let Some(field) = take_field(&mut self.reader, &mut rest)? {
            match (message.child(field.tag), field.content) {
                (Some(child), Some(content)) if content.end - content.start > self.least_bytes => {
                    splice.push_field(field.tag, self.message(child, content, depth + 1)?);
                }
                _ => splice.push_kept(field.whole),
            }
        }
        Ok(splice)
    }
}
