//! Holds the manual's commands to today's options. Most need data, GPUs or hosts to run.

use std::{fs, path::Path};

use clap::Parser;

use crate::{args::Run, tool::Tool};

#[test]
fn every_command_in_the_manual_is_accepted() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.chain([root.join("README.md")]);
    let mut accepted = 0;
    for page in pages.filter(|page| page.extension() == Some("md".as_ref())) {
        let text = fs::read_to_string(&page).unwrap();
        let blocks = text.split("```sh").skip(1).filter_map(|rest| rest.split("```").next());
        for line in blocks.flat_map(str::lines) {
            let words: Vec<_> = line.split_whitespace().take_while(|&word| word != "#").collect();
            for start in 0..words.len() {
                let refusal = match words[start] {
                    "purine" => Tool::try_parse_from(&words[start..]).err(),
                    "purine-run" => Run::try_parse_from(&words[start..]).err(),
                    _ => continue,
                };
                assert!(refusal.is_none(), "{}: {line}: {refusal:?}", page.display());
                accepted += 1;
            }
        }
    }
    assert!(accepted > 30);
}
