//! A thread for work that may wait for a disk, a lock or a network.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::error::Error;
use guard_policy::limits::LEASE_TERM;
use guard_types::sync::lock;

/// How long a job may wait for its store, its time in the queue included.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// Work that a store needs about every [`LEASE_TERM`], for as long as it says so.
pub trait Upkeep: Send + 'static {
    fn needs_upkeep(&self) -> bool {
        false
    }

    fn upkeep(&mut self, _deadline: Instant) {}
}

/// Owns a `T`, and runs jobs on it in order on a thread of its own.
///
/// The runtime may use the `T` itself through [`Self::idle`], for work that never waits. That
/// is refused while any job is unfinished, so nothing overtakes a job: a refund is in the store
/// before this process's next call is counted. Dropping the worker ends the thread.
pub struct StoreWorker<T> {
    name: String,
    shared: Arc<Shared<T>>,
    jobs: Sender<Job<T>>,
}

struct Shared<T> {
    state: Mutex<T>,
    unfinished: AtomicUsize,
    /// When a job last ended in anything but an outage.
    answered: Mutex<Instant>,
}

type Job<T> = Box<dyn FnOnce(&Shared<T>) + Send>;

impl<T: Upkeep> StoreWorker<T> {
    /// `name` is the store's, for errors. If the thread cannot be started, every job fails.
    pub fn start(name: String, state: T) -> Self {
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            unfinished: AtomicUsize::new(0),
            answered: Mutex::new(Instant::now()),
        });
        let (jobs, queue) = mpsc::channel();
        let served = Arc::clone(&shared);
        let thread = std::thread::Builder::new().name("store".to_owned());
        if let Err(cause) = thread.spawn(move || serve(&served, &queue)) {
            log::error!("cannot start a thread for {name}: {cause}");
        }
        Self { name, shared, jobs }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn idle(&self) -> Option<MutexGuard<'_, T>> {
        let state = self.shared.state.try_lock().ok()?;
        (self.shared.unfinished.load(Ordering::Acquire) == 0).then_some(state)
    }

    /// Queues `work` now. It runs whether or not the future is awaited, and gets its deadline.
    ///
    /// A job whose time went to others that the store did answer has met no outage. Otherwise an
    /// agent could make one by sending many calls at once.
    pub fn run<R, W>(&self, work: W) -> impl Future<Output = Result<R, Error>> + use<T, R, W>
    where
        R: Send + 'static,
        W: FnOnce(&mut T, Instant) -> Result<R, Error> + Send + 'static,
    {
        let deadline = Instant::now() + PATIENCE;
        let (answer, answered) = oneshot::channel();
        self.shared.unfinished.fetch_add(1, Ordering::AcqRel);
        // If the thread is gone, the job is dropped, and with it `answer`.
        drop(self.jobs.send(Box::new(move |shared| {
            let result = work(&mut lock(&shared.state), deadline);
            if !matches!(result, Err(Error::Unavailable { .. })) {
                *lock(&shared.answered) = Instant::now();
            }
            // Before the answer, so that the caller's next call finds the worker idle.
            shared.unfinished.fetch_sub(1, Ordering::AcqRel);
            drop(answer.send(result));
        })));
        let (store, shared) = (self.name.clone(), Arc::clone(&self.shared));
        async move {
            // The store's own time-out names the cause, but misses a stuck disk or name look-up.
            let answer = match tokio::time::timeout(PATIENCE + PATIENCE / 10, answered).await {
                Ok(Ok(answer)) => answer,
                Ok(Err(_)) => Err(Error::unusable(&store, "its thread is not running")),
                Err(_) => Err(Error::unavailable(&store, "it did not answer in time")),
            };
            let was_crowded_out = || *lock(&shared.answered) + PATIENCE / 2 > deadline;
            match answer {
                Err(Error::Unavailable { .. }) if was_crowded_out() => Err(Error::unusable(
                    store,
                    "too many calls wait for it; try again in a few seconds",
                )),
                answer => answer,
            }
        }
    }
}

fn serve<T: Upkeep>(shared: &Shared<T>, queue: &Receiver<Job<T>>) {
    let mut next_upkeep = Instant::now() + LEASE_TERM;
    loop {
        let needs_upkeep = lock(&shared.state).needs_upkeep();
        let job = match needs_upkeep {
            true => queue.recv_timeout(next_upkeep.saturating_duration_since(Instant::now())),
            false => queue.recv().map_err(RecvTimeoutError::from),
        };
        match job {
            Ok(job) => job(shared),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if Instant::now() >= next_upkeep {
            lock(&shared.state).upkeep(Instant::now() + PATIENCE / 5);
            next_upkeep = Instant::now() + LEASE_TERM;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Upkeep for () {}

    /// How eight jobs that are queued at once end, if each takes a second to give `answer`.
    async fn crowd(answer: fn() -> Error) -> Vec<Error> {
        let worker = StoreWorker::start("slow".to_owned(), ());
        let jobs = [(); 8].map(|()| {
            tokio::spawn(worker.run(move |(), deadline| {
                std::thread::sleep(Duration::from_secs(1));
                Err::<(), _>(match Instant::now() < deadline {
                    true => answer(),
                    false => Error::unavailable("slow", "it did not answer in time"),
                })
            }))
        });
        let mut errors = Vec::new();
        for job in jobs {
            errors.push(job.await.unwrap().unwrap_err());
        }
        errors
    }

    #[tokio::test]
    async fn a_long_queue_is_an_outage_only_if_the_store_answers_nobody() {
        let (answering, silent) = tokio::join!(
            crowd(|| Error::unusable("slow", "too few replicas")),
            crowd(|| Error::unavailable("slow", "it is down")),
        );
        let is_outage = |error: &Error| matches!(error, Error::Unavailable { .. });
        assert!(!answering.iter().any(is_outage), "{answering:?}");
        assert!(answering[7].to_string().contains("too many calls"));
        assert!(silent.iter().all(is_outage), "{silent:?}");
    }
}
