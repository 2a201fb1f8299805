//! Puts the report's markup, style, scripts and facts into one file.
//!
//! Names from users' files reach the page only inside its JSON, and the scripts show them only as
//! text. The page's policy also forbids it to load anything.

use serde_json::Value;

use super::Verdict;

const SCRIPTS: [&str; 6] = [
    include_str!("elements.js"),
    include_str!("curves.js"),
    include_str!("tables.js"),
    include_str!("network.js"),
    include_str!("timeline.js"),
    include_str!("main.js"),
];

pub fn render(verdict: Option<&Verdict>, facts: &Value) -> String {
    let (finding, advice) = verdict.map_or(("No step has been timed yet.", ""), |verdict| {
        (&*verdict.finding, &*verdict.advice)
    });
    // A verdict has only our words and numbers. Without `<`, no name can end the facts' element.
    let facts = facts.to_string().replace('<', "\\u003c");
    format!(
        include_str!("page.html"),
        style = include_str!("style.css"),
        finding = finding,
        advice = advice,
        facts = facts,
        script = SCRIPTS.join("\n"),
    )
}
