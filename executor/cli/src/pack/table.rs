//! Buffers in a CSV file, as programs and spreadsheets save it.

use std::collections::HashMap;
use std::io::Write;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ByteRecord, ReaderBuilder};
use oarlock_gc::Item;

use crate::output;

const COLUMNS: [&str; 4] = ["id", "lower", "upper", "size"];
const DELIMITERS: &[u8] = b",;\t|";

pub struct Buffer {
    /// Bytes, so that an id in any encoding is written back as it came.
    id: Vec<u8>,
    lower: i64,
    upper: i64,
    size: u64,
    alignment: Option<u64>,
}

impl Buffer {
    pub fn item(&self) -> Item {
        // The planner's times are unsigned, and only their order matters.
        let shifted = |time: i64| time.abs_diff(i64::MIN);
        Item::new(shifted(self.lower)..shifted(self.upper), self.size).alignment(self.alignment.unwrap_or(1))
    }
}

pub fn write_buffers(file: impl Write, buffers: &[Buffer], offsets: &[u64]) -> Result<()> {
    let has_alignments = buffers.iter().any(|buffer| buffer.alignment.is_some());
    let mut writer = csv::Writer::from_writer(file);
    writer.write_record(COLUMNS.into_iter().chain(["offset"]).chain(has_alignments.then_some("alignment")))?;
    for (Buffer { id, lower, upper, size, alignment }, offset) in buffers.iter().zip(offsets) {
        writer.write_field(id)?;
        let numbers = [lower.to_string(), upper.to_string(), size.to_string(), offset.to_string()];
        writer.write_record(numbers.into_iter().chain(has_alignments.then(|| alignment.unwrap_or(1).to_string())))?;
    }
    Ok(writer.flush()?)
}

/// A row that is not blank.
struct Row {
    line: usize,
    cells: ByteRecord,
}

impl Row {
    fn text(&self, column: usize) -> String {
        String::from_utf8_lossy(self.cells.get(column).unwrap_or_default()).trim().to_owned()
    }

    fn columns_named(&self, name: &str) -> Vec<usize> {
        (0..self.cells.len()).filter(|&column| self.text(column).eq_ignore_ascii_case(name)).collect()
    }

    fn missing_columns(&self) -> Vec<&'static str> {
        COLUMNS.into_iter().filter(|name| self.columns_named(name).is_empty()).collect()
    }

    fn number<T: TryFrom<i128>>(&self, column: usize, name: &str) -> Result<T> {
        let text = self.text(column);
        ensure!(!text.is_empty(), "{name} is empty");
        // Three zeros are not taken for decimals: to many people 1.000 is a thousand.
        let whole = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| text.strip_suffix(zeros)).unwrap_or(&text);
        let Ok(number) = whole.parse::<i128>() else {
            bail!("{name} is {text:?}: write a whole number in plain digits, with no separators, exponent or unit")
        };
        T::try_from(number).map_err(|_| anyhow!("{name} is {text}, which is out of range"))
    }
}

fn rows(file: &[u8], delimiter: u8) -> impl Iterator<Item = Result<Row>> {
    let reader = ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(file);
    // The reader's own count of lines stops short of the blank ones before a row, and ignores a lone CR.
    let mut line = 1;
    let mut counted = 0;
    let locate = move |cells: csv::Result<ByteRecord>| {
        let cells = cells?;
        let start = cells.position().map_or(counted, |position| position.byte() as usize);
        let start = start + file[start..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let ends_line =
            |&index: &usize| file[index] == b'\n' || (file[index] == b'\r' && file.get(index + 1) != Some(&b'\n'));
        line += (std::mem::replace(&mut counted, start)..start).filter(ends_line).count();
        Ok(Row { line, cells })
    };
    let is_blank = |row: &Row| row.cells.as_slice().trim_ascii().is_empty();
    reader.into_byte_records().map(locate).filter(move |row| !row.as_ref().is_ok_and(is_blank))
}

/// The header, which may stand under a title, and the delimiter that makes it one.
fn find_header(file: &[u8]) -> Result<(Row, u8)> {
    const MOST_TITLE_ROWS: usize = 20;
    let split =
        |&delimiter: &u8| rows(file, delimiter).take(MOST_TITLE_ROWS + 1).flatten().map(move |row| (row, delimiter));
    let nearest = DELIMITERS.iter().flat_map(split).min_by_key(|(row, _)| row.missing_columns().len());
    let (header, delimiter) = nearest.context("it is empty; it must start with the header id,lower,upper,size")?;
    match header.missing_columns() {
        missing if missing.is_empty() => Ok((header, delimiter)),
        _ if file.contains(&0) => bail!("it is not UTF-8 text; save it as \"CSV UTF-8\""),
        missing if missing == COLUMNS => bail!("it has no header; it must start with id,lower,upper,size"),
        missing => bail!("line {}: the header has no column named {}", header.line, missing.join(" or ")),
    }
}

pub fn read_buffers(file: &[u8]) -> Result<Vec<Buffer>> {
    if let Some(instead) = oarlock_import::files::failed_download(file) {
        bail!(instead);
    }
    let (header, delimiter) = find_header(file)?;
    let layout = Layout::new(&header).with_context(|| format!("line {}", header.line))?;
    let mut buffers = Vec::new();
    let mut lines_by_id = HashMap::new();
    for row in rows(file, delimiter) {
        let row = row?;
        let buffer = layout.read(&row).with_context(|| format!("line {}", row.line));
        if row.line <= header.line {
            ensure!(buffer.is_err(), "line {}: a buffer stands above the header, on line {}", row.line, header.line);
            continue;
        }
        let buffer = buffer?;
        if let Some(first) = lines_by_id.insert(buffer.id.clone(), row.line) {
            bail!("line {}: id {:?} is already used on line {first}", row.line, row.text(layout.id));
        }
        buffers.push(buffer);
    }
    if let Some(total) = total_row(&buffers) {
        bail!(
            "line {}: this looks like a total of the rows above; delete it, or give it another id",
            lines_by_id[&total.id]
        );
    }
    let is_known =
        |name: &str| COLUMNS.iter().chain(&["alignment", "offset", ""]).any(|known| name.eq_ignore_ascii_case(known));
    for name in (0..header.cells.len()).map(|column| header.text(column)).filter(|name| !is_known(name)) {
        output::tell(format!("note: column {name:?} is not used, and is left out of the output"));
    }
    Ok(buffers)
}

/// A spreadsheet's last row of sums would otherwise pass for a buffer, and double the height.
fn total_row(buffers: &[Buffer]) -> Option<&Buffer> {
    let (last, others) = buffers.split_last().filter(|(_, others)| others.len() > 1)?;
    let id = String::from_utf8_lossy(&last.id).to_lowercase();
    let sum: u128 = others.iter().map(|buffer| u128::from(buffer.size)).sum();
    ((id.contains("total") || id.trim() == "sum") && u128::from(last.size) == sum).then_some(last)
}

/// Which column holds what.
struct Layout {
    id: usize,
    lower: usize,
    upper: usize,
    size: usize,
    alignment: Option<usize>,
    /// The columns up to the last that has a name.
    width: usize,
}

impl Layout {
    fn new(header: &Row) -> Result<Self> {
        let find = |name: &str| match header.columns_named(name)[..] {
            [first, second, ..] => bail!("columns {} and {} are both named {name}; keep one", first + 1, second + 1),
            ref columns => Ok(columns.first().copied()),
        };
        let require = |name: &str| find(name)?.with_context(|| format!("no column is named {name}"));
        let width = (0..header.cells.len()).rfind(|&column| !header.text(column).is_empty()).map_or(0, |last| last + 1);
        Ok(Self {
            id: require("id")?,
            lower: require("lower")?,
            upper: require("upper")?,
            size: require("size")?,
            alignment: find("alignment")?,
            width,
        })
    }

    fn read(&self, row: &Row) -> Result<Buffer> {
        if let Some(extra) = (self.width..row.cells.len()).map(|column| row.text(column)).find(|text| !text.is_empty())
        {
            bail!(
                "{extra:?} is beyond the header's last column; quote an id that holds the delimiter, and write numbers with no separators"
            );
        }
        ensure!(!row.text(self.id).is_empty(), "id is empty");
        let lower = row.number(self.lower, "lower")?;
        let upper = row.number(self.upper, "upper")?;
        ensure!(lower <= upper, "upper ({upper}) is less than lower ({lower})");
        let alignment = self.alignment.filter(|&column| !row.text(column).is_empty());
        let alignment = alignment.map(|column| row.number(column, "alignment")).transpose()?;
        if let Some(alignment) = alignment {
            ensure!(u64::is_power_of_two(alignment), "alignment is {alignment}, which is not a power of two");
        }
        Ok(Buffer { id: row.cells[self.id].to_vec(), lower, upper, size: row.number(self.size, "size")?, alignment })
    }
}
