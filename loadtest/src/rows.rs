//! The rows of a CSV file, whose cells fill requests.

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord};

use crate::text;

const DELIMITERS: [u8; 3] = *b"\t;,";

/// At least one row, with the cells of all rows in one buffer.
pub(crate) struct Rows {
    origin: String,
    columns: Vec<String>,
    cells: StringRecord,
    /// The line on which each row starts.
    lines: Vec<u64>,
}

impl Rows {
    /// Parses a header and the rows below it, and skips empty rows. `origin` names `text` in errors.
    pub(crate) fn parse(text: &str, origin: &str) -> Result<Self> {
        let (delimiter, skipped_count) = detect_delimiter(text);
        let text = &remove_padding(text, delimiter.into(), skipped_count);
        let mut builder = ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true);
        let mut rows = Self {
            origin: origin.into(),
            columns: Vec::new(),
            cells: StringRecord::new(),
            lines: Vec::new(),
        };
        // A quote that is never closed includes this last record in its cell.
        let mut reader =
            builder.from_reader(std::io::Read::chain(text.as_bytes(), &b"\n\"\"\n"[..]));
        let mut lines = LineCounter { text, offset: 0, line: 1 };
        let mut record = StringRecord::new();
        for _ in 0..skipped_count {
            reader.read_record(&mut record)?;
        }
        while reader.read_record(&mut record).with_context(|| format!("cannot parse {origin}"))? {
            if record.iter().all(|cell| cell.trim().is_empty()) {
                continue;
            }
            let line = lines.find_line(record.position().map_or(0, csv::Position::byte) as usize);
            let is_closed = reader.position().byte() <= text.len() as u64 + 1;
            ensure!(is_closed, "{origin}, line {line}: a quote is not closed");
            rows.add_record(&record, line).with_context(|| format!("{origin}, line {line}"))?;
        }
        ensure!(!rows.lines.is_empty(), "{origin} needs a header and at least one row below it");
        Ok(rows)
    }

    fn add_record(&mut self, record: &StringRecord, line: u64) -> Result<()> {
        if self.columns.is_empty() {
            self.columns = record.iter().map(|name| name.trim().into()).collect();
            return Ok(());
        }
        let column_count = self.columns.len();
        ensure!(
            record.len() >= column_count && record.iter().skip(column_count).all(str::is_empty),
            "the row has {} cells, but the header has {column_count}; \
             start the file with the header, and quote cells that contain the delimiter",
            record.len()
        );
        for cell in record.iter().take(column_count) {
            self.cells.push_field(cell);
        }
        self.lines.push(line);
        Ok(())
    }

    pub(crate) fn row_count(&self) -> u64 {
        self.lines.len() as u64
    }

    pub(crate) fn find_column(&self, name: &str) -> Result<usize> {
        let Self { origin, columns, .. } = self;
        let mut indexes = (0..columns.len()).filter(|index| columns[*index] == name);
        match (indexes.next(), indexes.next()) {
            (Some(index), None) => Ok(index),
            (Some(_), Some(_)) => bail!("{origin} has several columns named {name:?}"),
            (None, _) => {
                bail!(
                    "{origin} has no column {name:?}; {}",
                    text::suggest_correction(name, columns)
                )
            }
        }
    }

    /// Returns a cell of the row at `row_index`, modulo the row count.
    pub(crate) fn get_cell(&self, row_index: u64, column_index: usize) -> &str {
        &self.cells[(row_index % self.row_count()) as usize * self.columns.len() + column_index]
    }

    /// Calls `validate` with each row's index, and adds the row's location to its error.
    pub(crate) fn validate_each(&self, mut validate: impl FnMut(u64) -> Result<()>) -> Result<()> {
        (0..).zip(&self.lines).try_for_each(|(row_index, line)| {
            validate(row_index).with_context(|| format!("{}, line {line}", self.origin))
        })
    }
}

/// Returns the delimiter, and the number of records that only declare it, as Excel's `sep=;` does.
fn detect_delimiter(text: &str) -> (u8, usize) {
    let header = get_nonblank_line(text, 0);
    if let Some(&[delimiter]) = header.strip_prefix("sep=").map(str::as_bytes) {
        return (delimiter, 1);
    }
    let unquoted = remove_quoted_text(header);
    let count = |delimiter: &u8| unquoted.bytes().filter(|byte| byte == delimiter).count();
    (DELIMITERS.into_iter().max_by_key(count).unwrap_or(b','), 0)
}

fn get_nonblank_line(text: &str, index: usize) -> &str {
    text.split(['\r', '\n']).filter(|line| !line.trim().is_empty()).nth(index).unwrap_or_default()
}

fn remove_quoted_text(line: &str) -> String {
    line.split('"').step_by(2).collect()
}

/// Removes the spaces before each quoted cell, whose quotes `csv` would otherwise read as content.
/// If the header has a space after each delimiter, also removes those before other cells.
fn remove_padding(text: &str, delimiter: char, header_index: usize) -> String {
    let header = remove_quoted_text(get_nonblank_line(text, header_index));
    let has_padding = header.contains(delimiter)
        && header.split(delimiter).skip(1).all(|name| name.starts_with(' '));
    let mut output = String::with_capacity(text.len());
    let mut rest = text;
    while !rest.is_empty() {
        let trimmed = rest.trim_start_matches(|it| it == ' ' && it != delimiter);
        if has_padding || trimmed.starts_with('"') {
            rest = trimmed;
        }
        // An escaped quote ends one quoted part and starts the next.
        let mut unquoted = rest;
        while let Some(content) = unquoted.strip_prefix('"') {
            unquoted = content.split_once('"').map_or("", |(_, after)| after);
        }
        let next = unquoted.split_once([delimiter, '\r', '\n']).map_or("", |(_, after)| after);
        output.push_str(&rest[..rest.len() - next.len()]);
        rest = next;
    }
    output
}

/// A record's own position precedes the blank lines above it, and the LF of a CRLF.
struct LineCounter<'a> {
    text: &'a str,
    offset: usize,
    line: u64,
}

impl LineCounter<'_> {
    /// The line of the first character at or after `offset` that is not a line break.
    fn find_line(&mut self, offset: usize) -> u64 {
        let start = self.text.len() - self.text[offset..].trim_start_matches(['\r', '\n']).len();
        self.line += self.text[self.offset..start].matches('\n').count() as u64;
        self.offset = start;
        self.line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreadsheet_exports_give_same_cells() {
        for text in [
            "id,name\n1,\"a,b\"\n2,é",
            "\r\n id ; name \r\n1;a,b\r\n;\r\n\r\n2;é\r\n",
            "id; name\n1; a,b\n2; é",
            "id\tname\r1\ta,b\r2\té\r",
            "sep=|\nid|name\n1|a,b||\n2|\"é\"",
        ] {
            let rows = Rows::parse(text, "rows").unwrap();
            let column_index = rows.find_column("name").unwrap();
            let cells = [0, 1, 2].map(|row_index| rows.get_cell(row_index, column_index));
            assert_eq!(cells, ["a,b", "é", "a,b"], "{text:?}");
        }
    }

    #[test]
    fn malformed_file_error_names_line() {
        for (text, expected) in [
            ("id,name\r\n\r\n1,a,b\r\n", "rows, line 3: the row has 3 cells"),
            ("id,name\n\"1\n\",a\n2\n", "rows, line 4: the row has 1 cells"),
            ("id,name\n1,\"a\n2,b\n", "rows, line 2: a quote is not closed"),
            ("id,name\n", "at least one row"),
        ] {
            let error = format!("{:#}", Rows::parse(text, "rows").err().unwrap());
            assert!(error.contains(expected), "{error}");
        }
    }
}
