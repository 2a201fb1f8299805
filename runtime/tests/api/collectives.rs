//! Collectives that users wire, across ranks and devices.

use purine::{Blob, DType, Dim, Graph, Init, Step, Tensor, ops, optim::Optimizer};

use crate::{
    team::on_ranks,
    toy::{assert_all_close, assert_close, refusal},
};

const APART: [&str; 3] = ["0/cpu:0", "1/cpu:0", "2/cpu:0"];
const PARTLY_TOGETHER: [&str; 3] = ["2/cpu:0", "0/cpu:0", "2/cpu:1"];

fn on_each(g: &Graph, places: [&str; 3], wire: impl Fn(usize) -> Blob) -> Vec<Blob> {
    (0..3).map(|member| g.on(places[member], || wire(member)).unwrap()).collect()
}

#[test]
fn each_member_gets_its_result_on_its_own_rank() {
    // An all-reduce of this many takes two trips, and its segments are uneven.
    const LEN: usize = 2000;
    for places in [APART, PARTLY_TOGETHER] {
        on_ranks(3, |job| {
            let g = Graph::new().job(job);
            let terms = on_each(&g, places, |member| {
                let values = Tensor::from_fn(DType::F32, &[LEN], |i| (i + 10 * member) as f64);
                g.constant(values.unwrap())
            });
            let terms = Vec::from_iter(&terms);
            let results = [
                ops::all_reduce(&terms),
                ops::reduce_scatter(&terms, 0),
                ops::all_gather(&terms, 0),
            ];
            let names = Vec::from_iter((0..9).map(|index| index.to_string()));
            let outputs = names.iter().map(String::as_str).zip(results.iter().flatten());
            let found = g.compile(&Vec::from_iter(outputs), &[]).unwrap().run(&[]).unwrap();

            let is_mine = |member: &usize| places[*member].starts_with(&job.rank().to_string());
            assert_eq!(found.len(), 3 * (0..3).filter(is_mine).count());
            let sum = |i: usize| (3 * i + 30) as f64;
            for member in (0..3).filter(is_mine) {
                let piece = [0..666, 666..1333, 1333..LEN][member].clone();
                assert_close(&found[&names[member]], (0..LEN).map(sum));
                assert_close(&found[&names[3 + member]], piece.map(sum));
                let joined = (0..3 * LEN).map(|i| (i % LEN + 10 * (i / LEN)) as f64);
                assert_close(&found[&names[6 + member]], joined);
            }
        });
    }
}

/// Three layers whose units are divided among the places. The plain version has no collective.
fn wide_layers(g: &Graph, places: [&str; 3], is_plain: bool) -> Step {
    let x = g.input("x", [Dim::BATCH, Dim::named("length").unwrap(), 4.into()]);
    let layer = |name: &str, inputs: &[Blob], outputs: usize| {
        on_each(g, places, |member| {
            let dims = [inputs[member].size(-1).unwrap(), outputs];
            let init = Init::Normal { mean: 0.0, std: 0.4 };
            let weight = g.parameter(&format!("{name}{member}"), &dims, init);
            ops::matmul(&ops::tanh(&inputs[member]), &weight)
        })
    };
    let total = |terms: &[Blob]| &terms[0] + &terms[1] + &terms[2];

    let first = layer("a", &[x.clone(), x.clone(), x], 2);
    let first = Vec::from_iter(&first);
    let joined =
        if is_plain { vec![ops::concat(&first, -1); 3] } else { ops::all_gather(&first, -1) };
    let second = layer("b", &joined, 7);
    let pieces = if is_plain {
        ops::split(&total(&second), &[2, 2, 3], -1)
    } else {
        ops::reduce_scatter(&Vec::from_iter(&second), -1)
    };
    let third = layer("c", &pieces, 5);
    let sums =
        if is_plain { vec![total(&third); 3] } else { ops::all_reduce(&Vec::from_iter(&third)) };
    let loss =
        total(&on_each(g, places, |member| ops::mean(&ops::sin(&(&sums[member] + member as f64)))));
    g.compile(&[("loss", &loss)], &Optimizer::sgd(0.5).minimize(&loss).unwrap()).unwrap()
}

#[test]
fn layers_that_are_divided_by_collectives_train_as_plain_ones_do() {
    let train = |g: Graph, places, is_plain| {
        let mut step = wide_layers(&g, places, is_plain);
        for dims in [[3, 2, 4], [5, 3, 4]] {
            let x = Tensor::from_fn(DType::F32, &dims, |i| (i as f64).cos()).unwrap();
            step.run(&[("x", &x)]).unwrap();
        }
        g.state_dict().unwrap()
    };
    let expected = train(Graph::new(), ["cpu:0"; 3], true);
    assert_all_close(&train(Graph::new(), ["cpu:1", "cpu:0", "cpu:2"], false), &expected);
    for places in [APART, PARTLY_TOGETHER] {
        on_ranks(3, |job| {
            assert_all_close(&train(Graph::new().job(job), places, false), &expected)
        });
    }
}

#[test]
fn blobs_that_do_not_fit_together_are_refused() {
    let g = Graph::new();
    let [a, b] =
        [("a", 2), ("b", 3)].map(|(name, width)| g.input(name, [Dim::BATCH, width.into()]));
    refusal(ops::all_reduce(&[&a, &b])[1].ty(), &["each term must be f32[batch, 2]"]);
    refusal(ops::all_gather(&[&a, &b], 0)[0].ty(), &["each input must be f32[batch, 2]"]);
    refusal(ops::reduce_scatter(&[&a; 3], 1)[2].ty(), &["of 2 cannot be cut into 3"]);
    refusal(ops::reduce_scatter(&[&a; 2], 0)[0].ty(), &["of batch cannot be cut into 2"]);
    refusal(ops::all_reduce(&[])[0].ty(), &["at least one"]);
}
