//! Markup that the page's sections share.

use anyhow::Result;
use maud::{Html, html};

use super::chart;

pub const MIB: f64 = 1024.0 * 1024.0;

/// Draws a chart at both widths, of which the style sheet shows one. `description` is for screen
/// readers.
pub fn render_figure(description: &str, draw: impl Fn(u32) -> Result<String>) -> Result<Html> {
    Ok(html! {
        figure role="img" aria-label=(description) {
            div.wide { (Html::from_already_escaped(draw(chart::WIDE)?)) }
            div.narrow { (Html::from_already_escaped(draw(chart::NARROW)?)) }
        }
    })
}

/// The first cell names its row. On a narrow screen a table of over four columns becomes a list.
pub fn render_table<const N: usize>(
    columns: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Html {
    html! {
        table.numbers.list[N > 4] {
            thead { tr { @for title in columns { th { (title) } } } }
            @for row in rows {
                tr { @for (title, cell) in columns.iter().zip(row) { td data-title=(title) { (cell) } } }
            }
        }
    }
}
