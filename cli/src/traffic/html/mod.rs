//! A report as one HTML page that needs no other file, and runs no script.

pub mod plot;

use self::plot::Plot;

const STYLE: &str = include_str!("page.css");

pub fn escaped(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")];
    entities.iter().fold(text.into(), |text: String, (plain, entity)| text.replace(plain, entity))
}

/// The first row is the heads.
pub fn table(rows: &[Vec<String>]) -> String {
    let row = |(number, cells): (usize, &Vec<String>)| {
        let tag = if number == 0 { "th" } else { "td" };
        let cells: String =
            cells.iter().map(|it| format!("<{tag}>{}</{tag}>", escaped(it))).collect();
        format!("<tr>{cells}</tr>\n")
    };
    let rows: String = rows.iter().enumerate().map(row).collect();
    format!("<div class=\"scroll\"><table>\n{rows}</table></div>\n")
}

pub fn paragraphs(lines: &[String]) -> String {
    lines.iter().map(|it| format!("<p>{}</p>\n", escaped(it))).collect()
}

/// Leaves out those with no points.
pub fn figures<'a>(plots: impl IntoIterator<Item = Plot<'a>>) -> String {
    let drawn = plots.into_iter().filter(|it| it.series.iter().any(|it| !it.points.is_empty()));
    format!(
        "<div class=\"plots\">\n{}</div>\n",
        String::from_iter(drawn.map(|it| it.figure() + "\n"))
    )
}

/// `2.50 Mpps` as `2.5 Mpps`.
pub fn trimmed(text: String) -> String {
    match text.split_once(' ') {
        Some((number, unit)) if number.contains('.') => {
            format!("{} {unit}", number.trim_end_matches('0').trim_end_matches('.'))
        }
        _ => text,
    }
}

pub fn page(title: &str, body: &str, setup: &[String]) -> String {
    let (title, setup) = (escaped(title), paragraphs(setup));
    format!(
        r#"<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{STYLE}</style></head>
<body><h1>{title}</h1>
{body}<h2>Set-up</h2>
<p>Sizes count the FCS, and bit rates the preamble and gap too.</p>
{setup}</body></html>
"#
    )
}
