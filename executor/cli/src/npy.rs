//! NumPy's `.npy` and `.npz` files. Memory grows with the bytes that arrive, never with what a header claims.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use oarlock_executor::Tensor;
use oarlock_import::files::failed_download;
use oarlock_ir::{DType, Type};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const MAGIC: &[u8] = b"\x93NUMPY";
const ARCHIVE_MAGIC: &[u8] = b"PK";
const LONGEST_HEADER: usize = 1 << 16;
/// The most bytes in all the arrays of one file, which bounds what a small compressed one can unpack to.
const MOST_BYTES: u64 = 16 << 30;

/// An element type that NumPy has.
struct NumpyType {
    dtype: DType,
    /// What a file's header calls it.
    code: &'static str,
    /// What a Python program calls it.
    name: &'static str,
}

const TYPES: &[NumpyType] = &[
    NumpyType { dtype: DType::F16, code: "f2", name: "float16" },
    NumpyType { dtype: DType::F32, code: "f4", name: "float32" },
    NumpyType { dtype: DType::F64, code: "f8", name: "float64" },
    NumpyType { dtype: DType::I8, code: "i1", name: "int8" },
    NumpyType { dtype: DType::I16, code: "i2", name: "int16" },
    NumpyType { dtype: DType::I32, code: "i4", name: "int32" },
    NumpyType { dtype: DType::I64, code: "i8", name: "int64" },
    NumpyType { dtype: DType::U8, code: "u1", name: "uint8" },
    NumpyType { dtype: DType::U16, code: "u2", name: "uint16" },
    NumpyType { dtype: DType::U32, code: "u4", name: "uint32" },
    NumpyType { dtype: DType::U64, code: "u8", name: "uint64" },
    NumpyType { dtype: DType::Bool, code: "b1", name: "bool" },
];

/// What NumPy calls an element type, if it has it.
pub fn type_name(dtype: DType) -> Option<&'static str> {
    if dtype == DType::Char {
        return Some("str");
    }
    TYPES.iter().find(|known| known.dtype == dtype).map(|known| known.name)
}

fn open(path: &Path) -> Result<BufReader<File>> {
    let mut reader = BufReader::new(File::open(path)?);
    ensure!(!reader.fill_buf()?.is_empty(), "the file is empty");
    match failed_download(reader.buffer()) {
        Some(instead) => bail!(instead),
        None => Ok(reader),
    }
}

/// Reads the one array of an `.npy` file.
pub fn load(path: &Path) -> Result<Tensor> {
    let read = || read_array(&mut open(path)?, &mut 0);
    read().with_context(|| format!("cannot read {path:?}"))
}

/// Reads the arrays of an `.npz` file, with their names.
pub fn load_archive(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let read = || {
        let file = open(path)?;
        ensure!(!file.buffer().starts_with(MAGIC), "it is an .npy file; give it as --input NAME=FILE");
        ensure!(file.buffer().starts_with(ARCHIVE_MAGIC), "it is not an .npz file");
        let mut archive = ZipArchive::new(file).map_err(|cause| match cause {
            ZipError::Io(cause) => anyhow!(cause),
            _ => anyhow!("the file is truncated or damaged; download or copy it again ({cause})"),
        })?;
        let positions = 0..archive.len();
        let mut unpacked = 0;
        let entry = |position| {
            let mut entry = archive.by_index(position)?;
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
            let array = read_array(&mut entry, &mut unpacked).with_context(|| format!("array {name:?}"))?;
            Ok((name, array))
        };
        positions.map(entry).collect::<Result<Vec<_>>>()
    };
    read().with_context(|| format!("cannot read {path:?}"))
}

struct Header {
    dtype: DType,
    /// The bytes of one number, or of one character of a string. The byte order applies within them.
    unit: usize,
    /// How many units one element has: 1 for a number, and for a string the characters that it has room for.
    units: usize,
    big_endian: bool,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    /// Reads a Python dictionary such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
    fn parse(text: &str) -> Result<Self> {
        let text: String = text.replace('"', "'").split_whitespace().collect();
        let after = |key: &str| Some(text.split_once(key)?.1);
        let Some((code, _)) = after("'descr':'").and_then(|rest| rest.split_once('\'')) else {
            bail!("its elements are not plain numbers");
        };
        let kind = code.trim_start_matches(['<', '>', '|', '=']);
        let room: Option<usize> = kind.strip_prefix(['U', 'S']).and_then(|count| count.parse().ok());
        let dtype = match TYPES.iter().find(|known| known.code == kind) {
            Some(known) => known.dtype,
            None if room.is_some() => DType::Char,
            None if kind == "O" => {
                bail!("it holds pickled objects; convert strings with .astype(\"str\") before saving")
            }
            None => bail!("its elements are of NumPy's type {code:?}, where numbers, booleans or strings are needed"),
        };
        let sizes = after("'shape':(").and_then(|rest| rest.split_once(')')).context("its header has no shape")?.0;
        // Python 2 wrote long integers with a suffix.
        let shape = sizes.split_terminator(',').map(|size| size.trim_end_matches('L').parse());
        let shape = shape.collect::<Result<_, _>>().with_context(|| format!("({sizes}) is not a shape"))?;
        let fortran_order = after("'fortran_order':").context("its header has no order")?.starts_with("True");
        let unit = if kind.starts_with('U') { size_of::<char>() } else { dtype.size() };
        Ok(Self { dtype, unit, units: room.unwrap_or(1), big_endian: code.starts_with('>'), fortran_order, shape })
    }

    fn read(reader: &mut impl Read) -> Result<Self> {
        let mut start = [0; 8];
        let mut length = [0; 4];
        let is_npy = reader.read_exact(&mut start).is_ok() && start.starts_with(MAGIC);
        ensure!(!start.starts_with(ARCHIVE_MAGIC), "it is an .npz file, which --inputs takes");
        ensure!(is_npy, "it is not an .npy file");
        reader.read_exact(&mut length[..if start[6] == 1 { 2 } else { 4 }]).context("its header is truncated")?;
        let length = u32::from_le_bytes(length) as usize;
        ensure!(length <= LONGEST_HEADER, "its header of {length} bytes is over the limit of {LONGEST_HEADER}");
        let mut text = vec![0; length];
        reader.read_exact(&mut text).context("its header is truncated")?;
        Self::parse(&String::from_utf8_lossy(&text))
    }
}

/// Reads an array, and adds its bytes to those that were `unpacked` from its file.
fn read_array(reader: &mut impl Read, unpacked: &mut u64) -> Result<Tensor> {
    let Header { dtype, unit, units, big_endian, fortran_order, shape } = Header::read(reader)?;
    ensure!(shape.len() <= Type::MAX_RANK, "its rank of {} is over the limit of {}", shape.len(), Type::MAX_RANK);
    let ty = Type::fixed(dtype, &shape);
    ensure!(units > 0, "its strings have room for no character");
    let size = units.saturating_mul(unit);
    let length = ty.element_count().and_then(|count| (count as u64).checked_mul(size as u64));
    let Some(length) = length.filter(|&length| length <= MOST_BYTES - *unpacked) else {
        bail!("{ty} takes the file over the limit of {} GiB of arrays", MOST_BYTES >> 30);
    };
    *unpacked += length;
    // Asking for one byte more reaches the end, where an archive checks its checksum.
    let mut reader = reader.take(length + 1);
    let check_length = |found: u64| {
        ensure!(found >= length, "it is truncated: {ty} takes {length} bytes, and it has {found}");
        ensure!(found == length, "it has more than the {length} bytes that {ty} takes");
        Ok(())
    };
    if dtype == DType::Char {
        let strings = read_strings(&mut reader, size, unit, big_endian)?;
        check_length(length + 1 - reader.limit())?;
        let source = |index| if fortran_order { fortran_position(index, &shape) } else { index };
        let ordered: Vec<&str> = (0..strings.len()).map(|index| &*strings[source(index)]).collect();
        return Ok(Tensor::from_strings_as(DType::PackedChar, &shape, &ordered)?);
    }
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    check_length(bytes.len() as u64)?;
    if big_endian {
        bytes.chunks_exact_mut(unit).for_each(<[u8]>::reverse);
    }
    if fortran_order {
        let element = |index| &bytes[fortran_position(index, &shape) * size..][..size];
        bytes = (0..bytes.len() / size).flat_map(element).copied().collect();
    }
    Ok(Tensor::from_bytes(dtype, &shape, &bytes)?)
}

/// Reads whole strings of `size` bytes until the end. In a file each takes the room of the longest, so only one is held so.
fn read_strings(reader: &mut impl Read, size: usize, unit: usize, big_endian: bool) -> Result<Vec<String>> {
    /// So many bytes are compared at once in looking for a string's end.
    const STRIDE: usize = 64;
    let mut reader = BufReader::new(reader);
    let mut strings = Vec::new();
    let mut row = Vec::new();
    while reader.by_ref().take(size as u64).read_to_end(&mut row)? == size {
        while row.ends_with(&[0; STRIDE]) {
            row.truncate(row.len() - STRIDE);
        }
        if big_endian {
            row.chunks_exact_mut(unit).for_each(<[u8]>::reverse);
        }
        strings.push(decode(&row, unit).context("a string is neither Unicode nor UTF-8")?);
        row.clear();
    }
    Ok(strings)
}

/// A string of UTF-8 or UTF-32, without the zeros that fill it up.
fn decode(row: &[u8], unit: usize) -> Option<String> {
    let text: String = match unit {
        1 => str::from_utf8(row).ok()?.into(),
        _ => row.as_chunks().0.iter().map(|&code| char::from_u32(u32::from_le_bytes(code))).collect::<Option<_>>()?,
    };
    Some(text.trim_end_matches('\0').into())
}

/// Where the element with a row-major index is in Fortran's order, in which the last axis is the most significant.
fn fortran_position(mut index: usize, shape: &[usize]) -> usize {
    let mut position = 0;
    for &length in shape.iter().rev() {
        position = position * length + index % length;
        index /= length;
    }
    position
}

/// The characters of a tensor's longest string, for which a file gives each one room.
fn room_of_strings(tensor: &Tensor) -> Result<usize> {
    Ok(tensor.strings()?.map(|string| string.chars().count()).fold(1, usize::max))
}

/// Writes one array. A type that NumPy lacks is widened, which changes no value.
pub fn write(writer: &mut impl Write, tensor: &Tensor) -> Result<()> {
    if tensor.dtype().is_text() {
        let room = room_of_strings(tensor)?;
        write_header(writer, &format!("U{room}"), crate::values::shape_of(tensor))?;
        let mut row = Vec::new();
        for string in tensor.strings()? {
            row.clear();
            row.extend(string.chars().flat_map(|code| u32::from(code).to_le_bytes()));
            row.resize(room * size_of::<char>(), 0);
            writer.write_all(&row)?;
        }
        return Ok(());
    }
    let carrier = crate::values::in_numpy(tensor.dtype());
    if carrier != tensor.dtype() {
        return write(writer, &crate::values::convert(tensor, carrier)?);
    }
    let Some(NumpyType { code, .. }) = TYPES.iter().find(|known| known.dtype == carrier) else {
        bail!("NumPy has no type for {}", tensor.dtype());
    };
    write_header(writer, code, tensor.shape())?;
    Ok(writer.write_all(tensor.bytes())?)
}

fn write_header(writer: &mut impl Write, code: &str, shape: &[usize]) -> Result<()> {
    let sizes: String = shape.iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    // The elements start at a multiple of 64 bytes.
    let prefix = MAGIC.len() + 4;
    let length = (prefix + header.len() + 1).next_multiple_of(64) - prefix;
    writer.write_all(&[MAGIC, &[1, 0], &u16::try_from(length)?.to_le_bytes()].concat())?;
    Ok(writeln!(writer, "{header:<0$}", length - 1)?)
}

/// Writes arrays under their names, as `numpy.savez` does.
pub fn write_archive(writer: &mut (impl Write + Seek), arrays: &[(&str, &Tensor)]) -> Result<()> {
    writer.stream_position().context("an .npz file cannot go to a pipe")?;
    let mut archive = ZipWriter::new(Deferring { writer, outcome: Ok(()), position: 0, end: 0 });
    for (name, tensor) in arrays {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        let size = match tensor.strings() {
            Ok(strings) => strings.len().saturating_mul(room_of_strings(tensor)?),
            Err(_) => tensor.bytes().len(),
        };
        archive.start_file(format!("{name}.npy"), options.large_file(size >= 1 << 29))?;
        write(&mut archive, tensor)?;
    }
    Ok(archive.finish()?.outcome?)
}

/// Keeps a writer's first failure for the end. A `ZipWriter` that meets one prints its own debugging text.
struct Deferring<W> {
    writer: W,
    outcome: io::Result<()>,
    position: u64,
    end: u64,
}

impl<W> Deferring<W> {
    fn attempt(&mut self, action: impl FnOnce(&mut W) -> io::Result<()>) {
        if self.outcome.is_ok() {
            self.outcome = action(&mut self.writer);
        }
    }
}

impl<W: Write> Write for Deferring<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|writer| writer.write_all(bytes));
        self.position += bytes.len() as u64;
        self.end = self.end.max(self.position);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(W::flush);
        Ok(())
    }
}

impl<W: Seek> Seek for Deferring<W> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(distance) => self.position.saturating_add_signed(distance),
            SeekFrom::End(distance) => self.end.saturating_add_signed(distance),
        };
        self.attempt(|writer| writer.seek(SeekFrom::Start(position)).map(drop));
        self.position = position;
        Ok(position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(header: &str, data: &[u8]) -> Result<Tensor> {
        let file = [MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data].concat();
        read_array(&mut &file[..], &mut 0)
    }

    #[test]
    fn fortran_order_and_big_endian_are_undone() {
        let columns: Vec<u8> = [1_i16, 4, 2, 5, 3, 6].into_iter().flat_map(i16::to_be_bytes).collect();
        let tensor = read("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }", &columns).unwrap();
        assert_eq!(tensor.shape(), [2, 3]);
        assert_eq!(tensor.as_slice::<i16>().unwrap(), [1, 2, 3, 4, 5, 6]);
    }

    #[test]
    fn every_type_comes_back_as_it_was_written() {
        for &NumpyType { dtype, .. } in TYPES {
            for shape in [&[][..], &[0, 3], &[2], &[2, 1, 3]] {
                let bytes = vec![1; shape.iter().product::<usize>() * dtype.size()];
                let mut file = Vec::new();
                write(&mut file, &Tensor::from_bytes(dtype, shape, &bytes).unwrap()).unwrap();
                let back = read_array(&mut &file[..], &mut 0).unwrap();
                assert_eq!((back.dtype(), back.shape(), back.bytes()), (dtype, shape, &bytes[..]));
            }
        }
    }

    #[test]
    fn strings_are_read_as_unicode_or_bytes_and_come_back() {
        let header = |code| format!("{{'descr': '{code}', 'fortran_order': True, 'shape': (2, 2), }}");
        let unicode: Vec<u8> =
            "é\0\0\0abc\0".chars().flat_map(|character| u32::from(character).to_be_bytes()).collect();
        for tensor in [read(&header(">U2"), &unicode), read(&header("|S2"), "é\0\0abc\0".as_bytes())] {
            let mut file = Vec::new();
            write(&mut file, &tensor.unwrap()).unwrap();
            let back = read_array(&mut &file[..], &mut 0).unwrap();
            assert_eq!(crate::values::type_of(&back).to_string(), "char[2, 2, 2]");
            assert_eq!(Vec::from_iter(back.strings().unwrap()), ["é", "ab", "", "c"]);
        }
    }

    #[test]
    fn the_arrays_of_one_file_share_its_limit() {
        let mut file = Vec::new();
        let mut unpacked = MOST_BYTES - 12;
        write(&mut file, &Tensor::from_bytes(DType::U8, &[8], &[0; 8]).unwrap()).unwrap();
        read_array(&mut &file[..], &mut unpacked).unwrap();
        assert!(read_array(&mut &file[..], &mut unpacked).unwrap_err().to_string().contains("over the limit"));
    }

    #[test]
    fn a_header_that_does_not_fit_its_data_is_refused() {
        for (code, shape, message) in [
            ("<f4", "(1000000000,)", "truncated"),
            ("<f4", "(1,)", "more than"),
            ("<f4", "(4294967296, 4294967296)", "over the limit"),
            ("<f4", "(-2,)", "not a shape"),
            ("<c8", "(1,)", "NumPy's type \"<c8\""),
            ("|O", "(1,)", ".astype(\"str\")"),
            ("<U0", "(99999999999,)", "no character"),
            ("<U9999999999999999999", "(1,)", "over the limit"),
        ] {
            let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': {shape}, }}");
            let failure = read(&header, &[0; 8]).unwrap_err().to_string();
            assert!(failure.contains(message), "{failure}");
        }
    }
}
