use std::fmt::Write;

use maud::{Html, html};
use raincheck_wire::text::escape_control_characters;
use unicode_width::UnicodeWidthStr;

/// A table that renders as text or HTML. Its first row is the heading.
pub(super) struct Table {
    rows: Vec<Vec<String>>,
    /// The indexes of the text columns. The others are numeric, and right-aligned.
    left_aligned_columns: &'static [usize],
}

impl Table {
    pub(super) fn new(heading: &[&str], left_aligned_columns: &'static [usize]) -> Self {
        let mut table = Self { rows: Vec::new(), left_aligned_columns };
        table.add_row(heading);
        table
    }

    pub(super) fn add_row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        self.rows
            .push(cells.into_iter().map(|cell| escape_control_characters(cell.as_ref())).collect());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rows.len() == 1
    }

    pub(super) fn render_text(&self) -> String {
        let width = |column: usize| self.rows.iter().map(|row| row[column].width()).max();
        let widths: Vec<usize> = (0..self.rows[0].len()).filter_map(width).collect();
        let mut text = String::new();
        for row in &self.rows {
            let padded = row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
                let padding = " ".repeat(width - cell.width());
                if self.left_aligned_columns.contains(&column) {
                    format!("{cell}{padding}")
                } else {
                    padding + cell
                }
            });
            let _ = writeln!(text, "{}", Vec::from_iter(padded).join("  ").trim_end());
        }
        text
    }

    pub(super) fn render_html(&self) -> Html {
        let get_class = |column| self.left_aligned_columns.contains(&column).then_some("words");
        html! {
            div.table {
                table {
                    @for (index, row) in self.rows.iter().enumerate() {
                        tr {
                            @for (column, cell) in row.iter().enumerate() {
                                @if index == 0 {
                                    th class=[get_class(column)] { (cell) }
                                } @else {
                                    td class=[get_class(column)] { (cell) }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_columns_align_by_display_width() {
        let mut table = Table::new(&["name", "n"], &[0]);
        table.add_row(["日本語", "1"]);
        table.add_row(["e\u{301}", "2"]);
        assert_eq!(table.render_text(), "name    n\n日本語  1\ne\u{301}       2\n");
    }
}
