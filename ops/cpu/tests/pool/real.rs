//! The pool on real threads.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use purine_cpu::{Pool, Priority, Work};

#[derive(Default)]
struct Log(Mutex<Vec<usize>>);

impl Work for Log {
    fn run(self: Arc<Self>, task: usize) {
        self.0.lock().unwrap().push(task);
    }
}

#[test]
fn nested_loops_from_several_callers_run_each_chunk_once() {
    let pool = Pool::with_caller(3).unwrap();
    let counts: Vec<_> = (0..35).map(|_| AtomicUsize::new(0)).collect();
    let visit = |i: usize| pool.for_each(5, |j| _ = counts[i * 5 + j].fetch_add(1, Relaxed));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..200).for_each(|_| pool.for_each(7, visit)));
        }
    });
    assert!(counts.iter().all(|count| count.load(Relaxed) == 800));
}

#[test]
fn a_panic_in_a_chunk_reaches_the_opener_and_spares_the_pool() {
    let pool = Pool::with_caller(2).unwrap();
    let faulty = || pool.for_each(100, |chunk| assert!(chunk != 60));
    assert!(panic::catch_unwind(AssertUnwindSafe(faulty)).is_err());
    let sum = AtomicUsize::new(0);
    pool.for_each(100, |chunk| _ = sum.fetch_add(chunk, Relaxed));
    assert_eq!(sum.into_inner(), 4950);
}

#[test]
fn tasks_run_by_priority_and_only_urgent_ones_interrupt_a_loop() {
    let (pool, log) = (Pool::with_caller(1).unwrap(), Arc::new(Log::default()));
    pool.submit(Priority::Normal, log.clone(), 30);
    pool.submit(Priority::High, log.clone(), 20);
    pool.submit(Priority::Urgent, log.clone(), 10);
    pool.for_each(2, |chunk| log.clone().run(chunk));
    pool.work_until(|| log.0.lock().unwrap().len() == 5);
    assert_eq!(*log.0.lock().unwrap(), [0, 10, 1, 20, 30]);
}
