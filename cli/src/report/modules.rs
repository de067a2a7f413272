//! The table of modules.

use maud::{Html, html};

use super::markup::render_table;
use crate::profile::Modules;

pub fn render_section(modules: &Modules) -> Html {
    html! {
        h2 { (Modules::TITLE) }
        (render_table(Modules::COLUMNS, modules.modules.iter().map(|module| module.format_row())))
        p.note {
            "A block counts for the module that allocated it, whichever frees it. Sizes are \
            rounded up to their classes."
            @for note in modules.list_notes() { " " (note) }
        }
    }
}
