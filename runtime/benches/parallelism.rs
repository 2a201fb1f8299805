//! How many threads a training step can keep busy: its work divided by its critical path.
//!
//! `parallelism THREADS NETWORK:BATCH...` takes networks of the zoo, or graph files. It plans each step
//! for so many threads, and times every task of every kernel on one thread, over zeros. A node's span
//! is its time if all its tasks ran at once. Memory bandwidth and waking threads are not counted.
//! With `PURINE_BENCH_NODES` set, it also lists each node's work and span in microseconds.

use std::{
    collections::HashMap,
    error::Error,
    time::{Duration, Instant},
};

use memmap2::MmapMut;
use purine::{Model, zoo};
use purine_compile::plan::{Action, Node, Operand, Plan};
use purine_cpu::{Cpu, Io, Isa, Pool};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The first run of a kernel also grows its workspace.
const RUNS: usize = 3;
/// How many kinds of node are listed for each critical path.
const LISTED: usize = 4;

#[derive(Clone, Copy, Default)]
struct Times {
    work: Duration,
    span: Duration,
}

fn zeros(operand: &Operand, samples: usize) -> Result<MmapMut> {
    let mut memory = MmapMut::map_anon(operand.range(0, samples).len())?;
    memory.fill(0);
    Ok(memory)
}

fn time(node: &Node, batch: usize, cpu: &Cpu) -> Result<Times> {
    let Action::Kernel(kernel) = &node.action else { return Ok(Times::default()) };
    let all_zeros = |operands: &[Operand]| -> Result<Vec<_>> {
        operands.iter().map(|operand| zeros(operand, batch)).collect()
    };
    let inputs = all_zeros(&node.inputs)?;
    let mut outputs = all_zeros(&node.outputs)?;
    let mut scratch = zeros(&node.scratch, batch)?;
    let mut best = Times { work: Duration::MAX, span: Duration::MAX };
    for _ in 0..RUNS {
        outputs.iter_mut().for_each(|output| output.fill(0));
        let inputs = inputs.iter().zip(&node.overwritten_by);
        let mut io = Io {
            cpu,
            samples: 0..batch,
            inputs: inputs.map(|(input, by)| if by.is_some() { &[] } else { &input[..] }).collect(),
            outputs: outputs.iter_mut().map(|output| &mut output[..]).collect(),
            scratch: &mut scratch,
        };
        let start = Instant::now();
        kernel.run(&mut io)?;
        let work = start.elapsed();
        best.work = best.work.min(work);
        best.span = best.span.min(work.saturating_sub(cpu.pool.take_overlap()));
    }
    Ok(best)
}

/// The nodes of the path whose spans add up to the most.
fn critical_path(plan: &Plan, times: &[Times]) -> Vec<usize> {
    let mut remaining = vec![Duration::ZERO; times.len()];
    let mut successor = vec![None; times.len()];
    for (index, node) in plan.nodes.iter().enumerate().rev() {
        let waiting = node.edges.same_step.iter().map(|&next| next as usize);
        successor[index] = waiting.max_by_key(|&next| remaining[next]);
        let after = successor[index].map_or(Duration::ZERO, |next| remaining[next]);
        remaining[index] = times[index].span + after;
    }
    let first = (0..times.len()).max_by_key(|&index| remaining[index]);
    std::iter::successors(first, |&index| successor[index]).collect()
}

/// The kinds of node that take the most of a path.
fn largest_parts(plan: &Plan, times: &[Times], path: &[usize], total: Duration) -> String {
    let mut parts: HashMap<&str, Duration> = HashMap::new();
    for &index in path {
        *parts.entry(plan.graph[plan.nodes[index].op].op.name()).or_default() += times[index].span;
    }
    let mut parts = Vec::from_iter(parts);
    parts.sort_by_key(|&(_, span)| std::cmp::Reverse(span));
    let describe = |&(name, span): &(&str, Duration)| {
        format!("{name} {:.0}%", 100.0 * span.div_duration_f64(total))
    };
    parts.iter().take(LISTED).map(describe).collect::<Vec<_>>().join(", ")
}

fn open(name: &str) -> Result<Model> {
    Ok(match zoo::find(name) {
        Ok(network) => Model::zoo(name, &network.input_shape, network.classes)?,
        Err(_) => Model::load(name)?,
    })
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let (threads, networks) = arguments.split_first().ok_or("give THREADS NETWORK:BATCH...")?;
    let cpu = Cpu::new(Pool::pretending(threads.parse()?), Isa::chosen()?);
    let lists_nodes = std::env::var_os("PURINE_BENCH_NODES").is_some();
    println!("| Network, batch | Work, ms | Critical path, ms | Work ÷ path | Most of the path |");
    println!("|---|---|---|---|---|");
    for network in networks {
        let (name, batch) = network.rsplit_once(':').ok_or("give each network as NAME:BATCH")?;
        let mut model = open(name)?;
        model.set_threads(cpu.pool.threads())?;
        model.recipe.batch_size = batch.parse()?;
        let plan = model.inspect(true)?.planned()?;
        let times = plan.nodes.iter().map(|node| time(node, plan.batch, &cpu));
        let times = times.collect::<Result<Vec<_>>>()?;
        let path = critical_path(&plan, &times);
        let work: Duration = times.iter().map(|it| it.work).sum();
        let span: Duration = path.iter().map(|&index| times[index].span).sum();
        for (index, node) in plan.nodes.iter().enumerate().filter(|_| lists_nodes) {
            let op = &plan.graph[node.op];
            let [work, span] = [times[index].work, times[index].span].map(|it| it.as_micros());
            let mark = if path.contains(&index) { "*" } else { "-" };
            let types = plan.graph.types(&op.inputs);
            let types = types.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
            eprintln!("{work} {span} {mark} {} {} {types}", op.op.name(), op.site.path);
        }
        println!(
            "| {name}, {batch} | {:.1} | {:.2} | {:.0} | {} |",
            1e3 * work.as_secs_f64(),
            1e3 * span.as_secs_f64(),
            work.div_duration_f64(span),
            largest_parts(&plan, &times, &path, span),
        );
    }
    Ok(())
}
