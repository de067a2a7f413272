//! The stacks of each ranking: a flame graph, and the first few in full.

use indexmap::IndexMap;
use maud::{Html, html};

use crate::profile::{NO_STACK, Profile, Ranking, Stack};
use crate::text;

const MAX_LISTED_STACKS: usize = 10;
const MAX_NAME_WIDTH: usize = 300;
const MAX_SUMMARY_WIDTH: usize = 100;
/// A frame with a smaller share of the graph's width is not drawn, or has no label.
const MIN_FRAME_SHARE: f64 = 0.004;
const MIN_LABEL_SHARE: f64 = 0.03;

/// A frame of a flame graph: its value, and its callees by name.
#[derive(Default)]
struct Node<'a> {
    value: u64,
    callees: IndexMap<&'a str, Node<'a>>,
}

pub fn render_section(profile: &Profile) -> Html {
    html! {
        @for ranking in Ranking::ALL {
            @let ranked = ranking.rank(&profile.collapsed_stacks);
            @if !ranked.is_empty() {
                h2 { (ranking.title()) }
                p.note { "Callers are above. Point at a frame to read it." }
                @let root = build_tree(ranking, &ranked);
                div.flames role="img" aria-label={ "Flame graph: " (ranking.title()) } {
                    (render_callees(&root, root.value))
                }
                @for (rank, stack) in ranked.iter().take(MAX_LISTED_STACKS).enumerate() {
                    @let lines = stack.format_lines(usize::MAX, MAX_NAME_WIDTH);
                    @let headline = ranking.format_headline(stack, &profile.stacks, profile.verdict.seconds);
                    details.stack open[rank == 0] {
                        summary { strong { (headline) } " " (console::truncate_str(&lines[0], MAX_SUMMARY_WIDTH, "…")) }
                        ol { @for line in &lines { li { (line) } } }
                    }
                }
            }
        }
        @for note in &profile.notes { p.note { (text::escape_controls(note)) } }
    }
}

fn build_tree<'a>(ranking: Ranking, stacks: &[&'a Stack]) -> Node<'a> {
    let mut root = Node::default();
    for stack in stacks {
        let names = stack.sites.iter().rev().map(|site| site.name.as_str());
        let mut node = &mut root;
        node.value += ranking.get_value(stack);
        for name in names.chain(stack.sites.is_empty().then_some(NO_STACK)) {
            node = node.callees.entry(name).or_default();
            node.value += ranking.get_value(stack);
        }
    }
    root
}

/// Each frame is a box whose width is its share of its caller's, so the graph fits any screen.
fn render_callees(caller: &Node, total: u64) -> Html {
    html! {
        @for (name, node) in &caller.callees {
            @let (name, share) = (text::escape_controls(name), node.value as f64 / total as f64);
            @if share >= MIN_FRAME_SHARE {
                div style=(format!("width: {:.2}%", 100.0 * node.value as f64 / caller.value as f64)) {
                    span title={ (name) " (" (text::format_percent(share)) ")" } {
                        @if share >= MIN_LABEL_SHARE { (console::truncate_str(&name, MAX_SUMMARY_WIDTH, "…")) }
                    }
                    (render_callees(node, total))
                }
            }
        }
    }
}
