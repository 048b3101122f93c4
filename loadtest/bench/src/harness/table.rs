//! Prints results as a Markdown table, one row at a time.

pub(crate) struct Table;

impl Table {
    pub(crate) fn new(title: &str, columns: &[&str]) -> Self {
        println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
        Self
    }

    pub(crate) fn print_row(&self, cells: &[String]) {
        println!("| {} |", cells.join(" | "));
    }
}
