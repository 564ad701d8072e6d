//! Counts for the runtime, which must never wait for a disk, a lock or a network.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::charger::{Charger, SharedQuota};
use crate::clock::{SharedClock, SystemClock};
use crate::counter_store::CounterStore;
use crate::error::Error;
use crate::options::{FailMode, StoreOptions};
use crate::redis::Redis;
use crate::sqlite::Sqlite;
use crate::worker::{PATIENCE, StoreWorker};
use guard_os::state::StateDir;
use guard_policy::Policy;
use guard_policy::engine::{Bill, Outcome, Refusal};
use guard_policy::limits::{Identity, Receipt};

/// The counts of every limit, shared exactly with the other guards of one store.
///
/// A call is in the store before [`Self::reserve`] returns, so a crash gives no quota back. In the
/// state folder that ordinarily takes one append, on the caller's thread. Whatever could wait goes
/// to a worker: Redis, a counter's first use, a full journal. A call that cannot be counted is
/// refused, unless Redis is out of reach and the fail mode is open.
pub struct Counters {
    quota: Arc<SharedQuota>,
    worker: Arc<StoreWorker<Charger>>,
    fails_open: bool,
    /// The kind of fault that the operator was last told of, while it lasts.
    reported: AtomicU8,
}

/// How full one limit is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gauge {
    pub counter: String,
    pub scope: String,
    pub used: u64,
    pub max: u64,
    /// `None` for a limit on concurrent calls.
    pub window_seconds: Option<u64>,
}

impl Counters {
    /// A store that is only out of reach is no error: limited calls are refused until it is back.
    pub fn open(state: &StateDir, options: &StoreOptions) -> Result<Self, Error> {
        let clock: SharedClock = Arc::new(SystemClock);
        let prefix = options.state_prefix.as_deref().unwrap_or_default();
        let (name, mut store): (_, Box<dyn CounterStore>) = match &options.state_dsn {
            Some(dsn) => {
                let redis = Redis::new(dsn, options)?;
                (redis.name().to_owned(), Box::new(redis))
            }
            None => (
                "sqlite".to_owned(),
                Box::new(Sqlite::new(state, prefix, Arc::clone(&clock))?),
            ),
        };
        let fault = match store.probe(Instant::now() + PATIENCE) {
            Err(error @ Error::Unavailable { .. }) => Some(error),
            probed => probed.map(|()| None)?,
        };
        let charger = Charger::new(store, clock)?;
        let counters = Self {
            quota: Arc::clone(charger.quota()),
            worker: Arc::new(StoreWorker::start(name, charger)),
            fails_open: options.state_dsn.is_some() && options.state_fail_mode == FailMode::Open,
            reported: AtomicU8::new(0),
        };
        counters.report(fault.as_ref());
        Ok(counters)
    }

    /// `sqlite`, or the Redis server's address without its password.
    pub fn describe(&self) -> &str {
        self.worker.name()
    }

    /// Charges a call. The future is ready at its first poll unless the store has to be waited
    /// for. Dropping it leaves no slot held.
    pub async fn reserve(
        &self,
        bill: &Bill,
        identity: Identity<'_>,
    ) -> Result<Reservation, Refusal> {
        if bill.is_empty() {
            return Ok(Reservation(None));
        }
        if let Some(receipt) = self.quota.draw(bill, identity) {
            return Ok(Reservation::new(receipt, &self.worker));
        }
        let at_once = (self.worker.idle())
            .and_then(|mut charger| charger.try_charge(bill, identity).transpose());
        let charged = match at_once {
            Some(charged) => charged.map(|verdict| Ok(Reservation::new(verdict?, &self.worker))),
            // Boxed, so that the future of an ordinary call stays small.
            None => Box::pin(self.charge_on_worker(bill.clone(), identity)).await,
        };
        self.report(charged.as_ref().err());
        match charged {
            Ok(verdict) => verdict,
            Err(error) if self.lets_through(&error) => Ok(Reservation(None)),
            Err(error) => Err(Refusal::new(
                "(store)",
                format!("The call cannot be counted: {error}."),
            )),
        }
    }

    /// One for each counter of the policy, under its lowest `max`.
    pub async fn gauges(
        &self,
        policy: &Policy,
        identity: Identity<'_>,
    ) -> Result<Vec<Gauge>, Error> {
        let mut maxima = BTreeMap::new();
        for limit in policy.limits().filter(|limit| limit.max < u64::MAX) {
            let max = maxima.entry(&limit.counter).or_insert(limit.max);
            *max = limit.max.min(*max);
        }
        if maxima.is_empty() {
            return Ok(Vec::new());
        }
        let counters: Vec<_> = maxima.keys().copied().cloned().collect();
        let counts = self.ask(identity, move |charger, identity, deadline| {
            charger.counts(&counters, identity, deadline)
        });
        let gauges = counts
            .await?
            .into_iter()
            .zip(maxima)
            .map(|(used, (counter, max))| Gauge {
                counter: counter.name.clone(),
                scope: counter.scope.name().to_owned(),
                used,
                max,
                window_seconds: counter
                    .period
                    .window()
                    .map(|window| window.as_secs().max(1)),
            });
        Ok(gauges.collect())
    }

    /// Waits for pending refunds, and returns unused leases and every slot.
    pub async fn close(&self) {
        if let Err(error) = self.worker.run(Charger::wind_up).await {
            self.report(Some(&error));
        }
    }

    async fn charge_on_worker(
        &self,
        bill: Bill,
        identity: Identity<'_>,
    ) -> Result<Result<Reservation, Refusal>, Error> {
        let worker = Arc::clone(&self.worker);
        let charged = self.ask(identity, move |charger, identity, deadline| {
            let verdict = charger.charge(&bill, identity, deadline)?;
            Ok(verdict.map(|receipt| Reservation::new(receipt, &worker)))
        });
        charged.await
    }

    /// Runs `work` on the worker, unless the future is dropped before its turn.
    async fn ask<T: Send + 'static>(
        &self,
        identity: Identity<'_>,
        work: impl FnOnce(&mut Charger, Identity<'_>, Instant) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let names =
            Arc::new([identity.grant, identity.session, identity.server].map(str::to_owned));
        let while_awaited = Arc::downgrade(&names);
        let answer = self.worker.run(move |charger, deadline| {
            let names = while_awaited.upgrade();
            let [grant, session, server] = names
                .as_deref()
                .ok_or_else(|| Error::unavailable("the answer", "nobody waits for it"))?;
            let identity = Identity {
                grant,
                session,
                server,
            };
            work(charger, identity, deadline)
        });
        answer.await
    }

    fn lets_through(&self, error: &Error) -> bool {
        self.fails_open && matches!(error, Error::Unavailable { .. })
    }

    /// Tells the operator once when calls begin to be refused or let through, and once at the end.
    fn report(&self, fault: Option<&Error>) {
        let kind = fault.map_or(0, |error| 1 + u8::from(self.lets_through(error)));
        if self.reported.swap(kind, Ordering::Relaxed) == kind {
            return;
        }
        match fault {
            Some(error) if self.lets_through(error) => log::error!(
                "{error}. Limits are not enforced until it is back (--state-fail-mode open)"
            ),
            Some(error) => log::error!("{error}. Meanwhile, calls that have a limit are refused"),
            None => log::warn!("counts are kept in {} again", self.describe()),
        }
    }
}

/// What a call has been charged. Dropped unsettled, the call counts as lost.
#[must_use]
pub struct Reservation(Option<(Receipt, Arc<StoreWorker<Charger>>)>);

impl Reservation {
    fn new(receipt: Receipt, worker: &Arc<StoreWorker<Charger>>) -> Self {
        Self(Some((receipt, Arc::clone(worker))))
    }

    /// Frees the call's concurrency slots, and refunds what `outcome` earns. It never blocks.
    pub fn settle(mut self, outcome: Outcome) {
        self.end(outcome);
    }

    /// A fault in a refund only loses quota until it expires, so nobody waits for the result.
    fn end(&mut self, outcome: Outcome) {
        let Some((receipt, worker)) = self.0.take() else {
            return;
        };
        let Some(due) = receipt.due(outcome) else {
            return;
        };
        let Some(mut charger) = worker.idle() else {
            return drop(worker.run(|charger, deadline| charger.give_back(due, deadline)));
        };
        // Queued while the charger is still held, so that no later count of slots gets ahead.
        if let Some(rest) = charger.try_give_back(due) {
            drop(worker.run(move |charger, deadline| charger.adjust(&rest, deadline)));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.end(Outcome::Lost);
    }
}
