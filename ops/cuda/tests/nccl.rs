//! Communicators on the stand-in for NCCL, and that the stand-in catches what it is there to catch.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};

use purine_core::DType;
use purine_cuda::{
    Address, Gpu, Memory, Result, Role,
    nccl::{Call, Communicator, Membership, Pattern, UniqueId},
};
use purine_emulator::Emulator;

/// The tests take turns, since a GPU has one stream for collectives.
fn turn() -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    let is_emulated = !Emulator::is_replaced() && Emulator::gpus_here();
    is_emulated.then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner))
}

fn connected(gpus: &[usize]) -> Result<Vec<Communicator>> {
    let id = UniqueId::new()?;
    let join = |(rank, &gpu)| {
        Communicator::new(Membership { id, gpu: Gpu::get(gpu)?, rank, size: gpus.len() }, || None)
    };
    let all = gpus.iter().enumerate().map(join).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let threads: Vec<_> = all.iter().map(|one| scope.spawn(|| one.connect())).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    Ok(all)
}

fn holding(communicator: &Communicator, values: &[f32]) -> Memory {
    Memory::holding(communicator.gpu(), bytemuck::cast_slice(values)).unwrap()
}

fn call(pattern: Pattern, count: usize, from: Address, to: Address) -> Call {
    Call { pattern, dtype: DType::F32, count, from, to }
}

fn drain(communicator: &Communicator) {
    communicator.gpu().stream(Role::Collective).synchronize().unwrap();
}

/// What rank 1 of three has afterwards, if rank r gives 10r + 1, 10r + 2 and so on.
fn result_of(pattern: Pattern, count: usize) -> [f32; 3] {
    let ranks = connected(&[2, 0, 1]).unwrap();
    let mut buffers = Vec::new();
    for (rank, communicator) in ranks.iter().enumerate() {
        let from = holding(communicator, &[1.0, 2.0, 3.0].map(|x| x + 10.0 * rank as f32));
        let to = holding(communicator, &[0.0; 3]);
        communicator.queue(vec![call(pattern, count, from.start(), to.start())]).unwrap();
        buffers.push((from, to));
    }
    ranks.iter().for_each(drain);
    let mut result = [0.0; 3];
    buffers[1].1.read(bytemuck::bytes_of_mut(&mut result)).unwrap();
    result
}

#[test]
fn each_pattern_gives_what_nccls_guide_says() {
    let Some(_turn) = turn() else { return };
    assert_eq!(result_of(Pattern::AllReduce, 2), [33.0, 36.0, 0.0]);
    assert_eq!(result_of(Pattern::ReduceScatter, 1), [36.0, 0.0, 0.0]);
    assert_eq!(result_of(Pattern::AllGather, 1), [1.0, 11.0, 21.0]);
    assert_eq!(result_of(Pattern::Reduce(1), 3), [33.0, 36.0, 39.0]);
    assert_eq!(result_of(Pattern::Reduce(2), 3), [0.0; 3]);
    assert_eq!(result_of(Pattern::Broadcast(2), 2), [21.0, 22.0, 0.0]);
}

#[test]
fn calls_in_another_order_on_one_rank_fail() {
    let Some(_turn) = turn() else { return };
    let ranks = connected(&[0, 1]).unwrap();
    let buffers: Vec<_> = ranks.iter().map(|rank| holding(rank, &[1.0; 3])).collect();
    for (rank, counts) in [[2, 3], [3, 2]].into_iter().enumerate() {
        let at = buffers[rank].start();
        for count in counts {
            ranks[rank].queue(vec![call(Pattern::AllReduce, count, at, at)]).unwrap();
        }
    }
    ranks.iter().for_each(drain);
    for rank in &ranks {
        let report = rank.check().unwrap_err().message;
        assert!(report.contains("not in one order"), "{report}");
    }
}

#[test]
fn aborting_frees_a_kernel_that_waits_for_a_rank_and_spoils_its_result() {
    let Some(_turn) = turn() else { return };
    let ranks = connected(&[0, 1]).unwrap();
    let buffer = holding(&ranks[0], &[1.0]);
    ranks[0].queue(vec![call(Pattern::AllReduce, 1, buffer.start(), buffer.start())]).unwrap();
    ranks[0].abort("rank 1 is frozen");
    drain(&ranks[0]);
    let mut result = 0f32;
    buffer.read(bytemuck::bytes_of_mut(&mut result)).unwrap();
    assert!(result.is_nan());
    assert_eq!(ranks[0].check().unwrap_err().message, "rank 1 is frozen");
    assert_eq!(ranks[0].queue(Vec::new()).unwrap_err().message, "rank 1 is frozen");
}

#[test]
fn a_shared_gpu_and_buffers_that_are_not_as_the_guide_says_are_refused() {
    let Some(_turn) = turn() else { return };
    assert!(connected(&[1, 1]).err().unwrap().message.contains("the same GPU"));

    let [own, foreign] = [0, 1].map(|gpu| Memory::new(Gpu::get(gpu).unwrap(), 16).unwrap());
    let at = own.start();
    for (call, rule) in [
        (call(Pattern::AllReduce, 4, foreign.start(), at), "the communicator's GPU"),
        (call(Pattern::AllGather, 3, at, at), "one allocation"),
        (call(Pattern::AllReduce, 2, at, at + 4), "overlap"),
        (call(Pattern::ReduceScatter, 2, at, at + 8), "overlap"),
        (call(Pattern::Broadcast(2), 2, at, at), "root"),
    ] {
        let refusal = connected(&[0, 1]).unwrap()[0].queue(vec![call]).unwrap_err().message;
        assert!(refusal.contains(rule), "{refusal}");
    }
}
