//! The commands of `docs/tutorial.md`, as they stand there.

use crate::sandbox::{PURINE_RUN, Sandbox};

#[test]
fn every_command_of_the_tutorial_works() {
    let sandbox = Sandbox::new();
    for number in 0..5 {
        let cat = include_bytes!("../../../data/fixtures/rgb.jpg");
        sandbox.write(&format!("photos/cat/{number}.jpg"), cat);
        let dog = include_bytes!("../../../data/fixtures/palette.png");
        sandbox.write(&format!("photos/dog/{number}.png"), dog);
    }
    let blocks = include_str!("../../../../docs/tutorial.md").split("```sh").skip(1);
    for line in blocks.flat_map(|block| block.split("```").next().unwrap().trim().lines()) {
        match line.split_once(' ').unwrap() {
            ("purine-run", arguments) => sandbox.run(arguments),
            (_, arguments) => sandbox.tool(&arguments.replace("purine-run", PURINE_RUN)),
        }
        .succeeds();
    }
    assert_eq!(sandbox.text("cats.csv").lines().count(), 6);
    assert!(sandbox.text("both/report.html").contains("limits this run"));
}
