//! The pool's own source under loom, which tries the interleavings and the stale reads that the memory
//! model allows. It fails on a thread that sleeps for ever, and on uses of a cell that nothing orders.

#![allow(unsafe_code)]

#[path = "../../src/pool.rs"]
#[allow(dead_code)]
mod pool;
mod real;

use std::sync::{Arc, atomic::Ordering::*};

use loom::{cell::UnsafeCell, sync::atomic::AtomicBool};
use pool::{Pool, Priority, Work};

mod threads {
    use std::{collections::VecDeque, sync::atomic::Ordering::Relaxed};

    pub use loom::{
        sync::{
            Condvar, Mutex, MutexGuard,
            atomic::{AtomicBool, AtomicUsize, fence},
        },
        thread::Builder,
    };

    /// Loom's macro has no form for constants.
    macro_rules! local {
        ($(#[$doc:meta])* static $name:ident: $type:ty = const $value:block;) => {
            loom::thread_local!(static $name: $type = { let value = $value; value });
        };
    }
    pub(crate) use local as thread_local;

    pub const SPIN: std::time::Duration = std::time::Duration::ZERO;

    pub struct Backoff;

    impl Backoff {
        pub fn new() -> Self {
            Self
        }

        pub fn snooze(&self) {
            loom::thread::yield_now();
        }
    }

    /// Weaker than crossbeam's: whether it is empty may be stale.
    pub struct SegQueue<T>(Mutex<VecDeque<T>>, AtomicUsize);

    impl<T> Default for SegQueue<T> {
        fn default() -> Self {
            Self(Mutex::default(), AtomicUsize::new(0))
        }
    }

    impl<T> SegQueue<T> {
        fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
            let mut items = self.0.lock().unwrap();
            let result = change(&mut items);
            self.1.store(items.len(), Relaxed);
            result
        }

        pub fn push(&self, item: T) {
            self.change(|items| items.push_back(item));
        }

        pub fn pop(&self) -> Option<T> {
            self.change(VecDeque::pop_front)
        }

        pub fn is_empty(&self) -> bool {
            self.1.load(Relaxed) == 0
        }
    }
}

fn check(preemptions: usize, scene: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(scene);
}

#[derive(Default)]
struct Count(UnsafeCell<usize>);

// SAFETY: loom panics before an access that races with another.
unsafe impl Sync for Count {}

impl Count {
    fn add(&self, more: usize) -> usize {
        // SAFETY: as above.
        self.0.with_mut(|count| unsafe {
            *count += more;
            *count
        })
    }
}

#[test]
fn a_loop_runs_each_chunk_once_and_outlives_its_helpers() {
    check(3, || {
        let (pool, counts) = (Pool::with_caller(2).unwrap(), <[Count; 2]>::default());
        for round in 1..=2 {
            pool.for_each(2, |chunk| _ = counts[chunk].add(1));
            assert!(counts.iter().all(|count| count.add(0) == round));
        }
    });
}

/// A task on one pool that tells whoever waits in another, as a second device does.
struct Errand {
    home: Pool,
    count: Count,
    done: AtomicBool,
}

impl Work for Errand {
    fn run(self: Arc<Self>, task: usize) {
        self.count.add(task);
        self.done.store(true, Release);
        self.home.wake_all();
    }
}

#[test]
fn neither_a_task_nor_its_end_is_slept_through() {
    check(4, || {
        let (home, away) = (Pool::with_caller(1).unwrap(), Pool::new(1).unwrap());
        let errand = Arc::new(Errand { home, count: Count::default(), done: false.into() });
        away.submit(Priority::Normal, errand.clone(), 7);
        errand.home.work_until(|| errand.done.load(Acquire));
        assert_eq!(errand.count.add(0), 7);
    });
}
