//! `--eval`, `--predict` and `--feed`.

use purine::{Graph, Model, Tensor, npy, ops};

use crate::sandbox::Sandbox;

const TEST_IMAGES: &str = "toy/t10k-images-idx3-ubyte";

#[test]
fn a_saved_model_measures_as_it_did_when_its_training_ended() {
    let sandbox = Sandbox::new();
    let trained = sandbox.run("mlp --data toy --steps 1 --lr 0.01 --out o --json").summary();
    for model in ["o/model.purine", "o", "mlp --weights o/weights.safetensors"] {
        for data in ["--data toy", &format!("--val-data {TEST_IMAGES}")] {
            let measured = sandbox.run(&format!("{model} --eval {data} --json")).summary();
            assert_eq!(measured["val_accuracy"], trained["val_accuracy"]);
            assert_eq!(measured["val_samples"], 21);
        }
    }
}

#[test]
fn predictions_are_the_softmax_of_the_logits_in_the_datas_order() {
    let sandbox = Sandbox::new();
    sandbox.run("mlp --data toy --steps 20 --out o").succeeds();
    sandbox.write("unlabelled", sandbox.read(TEST_IMAGES));
    let predict = |flags| sandbox.run(&format!("o --predict --data unlabelled {flags}")).succeeds();
    let rows = predict("").stdout;
    assert_eq!(
        (predict("--output p.csv").stdout, sandbox.text("p.csv")),
        ("".into(), rows.clone())
    );
    predict("--output p.npy");

    let logits: Vec<f64> = npy::load(sandbox.path("p.npy")).unwrap().iter().collect();
    let expected = logits.chunks(3).enumerate().map(|(sample, row)| {
        let probability = row[sample % 3].exp() / row.iter().map(|logit| logit.exp()).sum::<f64>();
        format!("unlabelled#{sample},{},{probability:.6}\n", sample % 3)
    });
    assert_eq!(logits.len(), 21 * 3);
    assert_eq!(rows, format!("path,class,probability\n{}", expected.collect::<String>()));
}

#[test]
fn class_names_stay_text_in_a_spreadsheet_and_on_a_terminal() {
    let sandbox = Sandbox::new();
    let mut model = Model::zoo("mlp", &[1, 6, 6], 1).unwrap();
    model.classes = vec!["=SUM(1,2)\u{1b}[2J".into()];
    model.save(sandbox.path("m.purine")).unwrap();
    let rows = sandbox.run(&format!("m.purine --predict --data {TEST_IMAGES}")).succeeds().stdout;
    assert!(rows.contains("#0,\"'=SUM(1,2)\u{fffd}[2J\",1.000000\n"), "{rows}");
}

#[test]
fn any_graph_is_fed_and_fetched_by_name() {
    let (sandbox, g) = (Sandbox::new(), Graph::new());
    let product = g.input("a", [2]) * g.input("b", [2]);
    g.save(sandbox.path("g.purine"), &[("product", &product), ("dot", &ops::sum(&product))])
        .unwrap();
    npy::save(sandbox.path("a.npy"), &Tensor::new(&[2], vec![2f64, 3.0]).unwrap()).unwrap();

    let fed = "g.purine --feed a=a.npy --feed b=a.npy";
    sandbox.run(&format!("{fed} --fetch dot=dot.npy")).succeeds();
    assert_eq!(npy::load(sandbox.path("dot.npy")).unwrap(), Tensor::scalar(13f32));
    sandbox.run(&format!("{fed} --fetch dt=dot.npy")).fails(2, &["no output `dt`", "dot"]);
    sandbox.run("g.purine --feed a=a.npy").fails(2, &["`b`"]);
    sandbox.run("g.purine").fails(2, &["no loss", "--feed"]);
}
