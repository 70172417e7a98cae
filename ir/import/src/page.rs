//! Keeps the tables of `docs/operators.md` the same as the importers' own.

use crate::accepted::Accepted;
use crate::{onnx, paddle};

fn describe(attributes: &'static str) -> String {
    let describe = |attribute: Accepted| {
        let notes = [
            attribute.first.map(|first| format!("from {first}")),
            attribute.end.map(|end| format!("before {end}")),
            attribute
                .values
                .filter(|&values| values != "TYPE")
                .map(|values| values.trim_matches('|').replace('|', ", ")),
            attribute.excuse.map(String::from),
        ];
        match Vec::from_iter(notes.into_iter().flatten()).join("; ") {
            notes if notes.is_empty() => format!("`{}`", attribute.name),
            notes => format!("`{}` ({notes})", attribute.name),
        }
    };
    Vec::from_iter(Accepted::list(attributes).map(describe)).join(", ")
}

/// The page with these rows, sorted, under this header.
fn with_table(page: &str, header: &str, rows: impl Iterator<Item = String>) -> String {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| row.to_lowercase());
    let (before, after) = page.split_once(header).unwrap();
    let after = after.split_inclusive('\n').skip_while(|line| line.starts_with('|'));
    [before, header].into_iter().chain(rows.iter().map(String::as_str)).chain(after).collect()
}

#[test]
fn the_page_of_operators_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
    let written = std::fs::read_to_string(path).unwrap();
    assert!(written.contains(&format!("opset 1 to {}", onnx::table::NEWEST_OPSET)));
    assert!(written.contains(&format!("versions 1 to {}", paddle::schema::NEWEST_VERSION)));
    let rows = onnx::table::Operator::all()
        .map(|operator| format!("| {} | {} | {} |\n", operator.name, operator.since, describe(operator.attributes)));
    let page = with_table(&written, "| Operator | From opset | Attributes |\n|---|---|---|\n", rows);
    let rows = paddle::table::Row::all().map(|row| format!("| {} | {} |\n", row.name, describe(row.attributes)));
    let page = with_table(&page, "| Operation | Attributes |\n|---|---|\n", rows);
    if std::env::var_os("OARLOCK_BLESS").is_some() {
        std::fs::write(path, page).unwrap();
    } else {
        assert!(written == page, "run `OARLOCK_BLESS=1 cargo test -p oarlock-import --lib`");
    }
}
