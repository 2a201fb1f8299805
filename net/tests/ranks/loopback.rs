//! The interface's promises, with every rank in this process.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use purine_net::{Error, Job, Options, Outgoing, Result, Tag};

use crate::mail::{DEADLINE, Tray, exchange};

fn ranks<const N: usize>() -> [Job; N] {
    Job::loopback(N, &Options::default()).unwrap().try_into().unwrap()
}

fn on_each<T: Send>(jobs: &[Job], work: impl Fn(&Job) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = jobs.iter().map(|job| scope.spawn(|| work(job))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// An error's text, with this machine's name left out.
fn told(job: &Job, error: Error) -> String {
    error.to_string().replace(&format!(" ({})", job.host(0)), "")
}

/// A byte to send, whose `done` runs a function.
struct Then<F>(F);

impl<F: FnOnce(Result<()>) + Send> Outgoing for Then<F> {
    fn bytes(&self) -> &[u8] {
        &[1]
    }

    fn done(self: Box<Self>, result: Result<()>) {
        self.0(result);
    }
}

#[test]
fn every_message_reaches_its_receive() {
    for size in [1, 2, 5] {
        let jobs = Job::loopback(size, &Options::default()).unwrap();
        assert_eq!(on_each(&jobs, exchange), vec![Ok(()); size]);
        let last = &jobs[size - 1];
        assert_eq!(
            (last.local_rank(), last.local_size(), last.transport()),
            (size - 1, size, "tcp")
        );
    }
}

#[test]
fn a_collective_call_takes_more_bytes_than_one_of_its_messages_holds() {
    const PART_BYTES: usize = 64 << 20;
    let bytes = (0..=250).collect::<Vec<u8>>().repeat(PART_BYTES / 250);
    on_each(&ranks::<2>(), |job| {
        let expected = [&bytes[..PART_BYTES], &bytes[..PART_BYTES + 5]];
        assert!(job.all_gather(expected[job.rank()].into()).unwrap() == expected);
        assert_eq!(job.all_gather(vec![7]).unwrap(), [[7], [7]]);
    });
}

#[test]
fn messages_with_one_tag_match_in_order() {
    let [a, b] = ranks();
    let bytes = |i: u32| i.to_le_bytes().to_vec();
    let early = (0..1000).fold(Tray::new(), |tray, _| tray.receive(&b, 0, 7, 4));
    (0..2000).fold(Tray::new(), |tray, i| tray.send(&a, 1, 7, 3, bytes(i)));
    assert!((0..1000).all(|i| early.next() == Ok(bytes(i))));
    assert!((1000..2000).all(|i| Tray::new().receive(&b, 0, 7, 4).next() == Ok(bytes(i))));
}

#[test]
fn an_urgent_message_overtakes_one_queued_before_it() {
    let [a, b] = ranks().map(Arc::new);
    let tray = Tray::new().receive(&b, 0, 1, 1 << 20).receive(&b, 0, 2, 6);
    // Queued from the network thread, so that nothing is sent between the two.
    let sender = a.clone();
    let queue_both = move |_| {
        Tray::new().send(&sender, 1, 1, 9, vec![0; 1 << 20]).send(
            &sender,
            1,
            2,
            0,
            b"urgent".into(),
        );
    };
    a.send(1, Tag(0), 0, Box::new(Then(queue_both)));
    assert_eq!([(); 2].map(|()| tray.next().unwrap().len()), [6, 1 << 20]);
}

#[test]
fn traffic_is_counted_at_both_ends_with_little_framing() {
    let jobs = ranks::<2>();
    Tray::new().send(&jobs[0], 1, 0, 0, vec![0; 8_000_000]);
    Tray::new().receive(&jobs[1], 0, 0, 8_000_000).next().unwrap();
    assert_eq!(on_each(&jobs, Job::finish), [Ok(()), Ok(())]);
    let [a, b] = jobs.each_ref().map(Job::traffic);
    assert_eq!((a.bytes_sent, a.bytes_received), (b.bytes_received, b.bytes_sent));
    assert!((8_000_001..8_008_000).contains(&a.bytes_sent), "{a:?}");
    assert!(a.busy > Duration::ZERO && jobs[0].traffic() == a);
}

#[test]
fn the_shared_epoch_is_one_moment_within_the_call() {
    let calls = on_each(&ranks::<3>(), |job| {
        let (start, epoch) = (Instant::now(), job.shared_epoch().unwrap());
        let took = start.elapsed();
        job.finish().unwrap();
        (epoch, took)
    });
    // The ranks share a clock here. The best of eight trips is at most their mean.
    let truth = calls[0].0;
    assert!(calls.iter().all(|&(epoch, took)| epoch.max(truth) - epoch.min(truth) <= took / 16));
}

#[test]
fn the_first_cause_reaches_every_message_on_every_rank() {
    let jobs = ranks::<3>();
    let pending = on_each(&jobs, |job| Tray::new().receive(job, (job.rank() + 1) % 3, 0, 8));
    Tray::new().send(&jobs[2], 0, 1, 0, vec![0; 20 << 20]);
    jobs[2].abort("the loss is NaN");
    jobs[2].abort("a later cause");
    for (job, pending) in jobs.iter().zip(pending) {
        let cause = pending.next().unwrap_err();
        assert_eq!(
            Tray::new().send(job, (job.rank() + 1) % 3, 0, 0, vec![]).next(),
            Err(cause.clone())
        );
        assert_eq!(job.all_gather(vec![]), Err(cause.clone()));
        assert_eq!((job.finish(), job.failure()), (Err(cause.clone()), Some(cause.clone())));
        assert_eq!(told(job, cause), "rank 2: the loss is NaN");
    }
}

#[test]
fn a_length_that_differs_fails_the_job_whichever_side_comes_first() {
    for message_comes_first in [false, true] {
        let [a, b] = ranks();
        if message_comes_first {
            Tray::new().send(&a, 1, 5, 0, vec![0; 12]).send(&a, 1, 6, 0, vec![]);
            Tray::new().receive(&b, 0, 6, 0).next().unwrap();
        }
        let tray = Tray::new().receive(&b, 0, 5, 8);
        Tray::new().send(&a, 1, 5, 0, vec![0; 12]);
        let cause = tray.next().unwrap_err();
        assert_eq!(a.finish(), Err(cause.clone()));
        assert_eq!(told(&a, cause), "rank 0 sent 12 bytes with tag 5, where 8 were expected");
    }
}

#[test]
fn a_wrong_address_fails_only_that_message() {
    let jobs = ranks::<2>();
    for (peer, tag) in [(0, 0), (2, 0), (1, 1 << 63)] {
        let tray = Tray::new().send(&jobs[0], peer, tag, 0, vec![]).receive(&jobs[0], peer, tag, 0);
        assert!(tray.next().unwrap_err().is_usage() && tray.next().unwrap_err().is_usage());
    }
    assert_eq!(on_each(&jobs, exchange), [Ok(()), Ok(())]);
    assert!(Tray::new().send(&jobs[0], 1, 0, 0, vec![]).next().unwrap_err().is_usage());
}

#[test]
fn a_rank_that_is_dropped_fails_the_others() {
    let [a, b] = ranks();
    drop(b);
    assert_eq!(told(&a, a.finish().unwrap_err()), "rank 1 left the job without finishing");
}

#[test]
fn waiting_for_a_rank_that_has_finished_is_an_error() {
    let jobs = ranks::<2>();
    let causes = on_each(&jobs, |job| match job.rank() {
        0 => told(job, job.finish().unwrap_err()),
        _ => told(job, job.broadcast(vec![]).unwrap_err()),
    });
    assert_eq!(causes, ["rank 0 finished while rank 1 still waits for it"; 2]);
}

#[test]
fn a_callback_that_would_block_is_refused_and_one_that_panics_fails_the_job() {
    let [a, b] = ranks().map(Arc::new);
    let (job, (report, outcome)) = (a.clone(), mpsc::channel());
    a.send(1, Tag(0), 0, Box::new(Then(move |_| report.send(job.finish()).unwrap())));
    assert!(outcome.recv_timeout(DEADLINE).unwrap().unwrap_err().is_usage());
    a.send(1, Tag(0), 0, Box::new(Then(|_| panic!("on purpose"))));
    assert_eq!(told(&b, b.finish().unwrap_err()), "rank 0 panicked while completing a message");
}

#[test]
fn bad_options_are_usage_errors() {
    let edits: [fn(&mut Options); 3] = [
        |options| options.timeout = Duration::ZERO,
        |options| options.ports = Some(0..=9),
        |options| options.interface = Some("no-such-interface".into()),
    ];
    for edit in edits {
        let mut options = Options::default();
        edit(&mut options);
        assert!(Job::loopback(2, &options).unwrap_err().is_usage(), "{options:?}");
    }
}
