//! Counts in Redis or Valkey, for guards on many hosts. The server's clock is the one for all.

mod dsn;
mod sentinel;
mod server;
mod tls;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::dsn::Dsn;
use self::sentinel::Sentinels;
use self::server::Server;
use self::tls::Certificates;
use crate::counter_store::{Change, CounterStore, Write, revise};
use crate::error::Error;
use crate::options::StoreOptions;
use guard_policy::limits::Now;

/// One command, not a pipeline, in which each answer would get a time-out of its own.
const READ: &str = "
local values = {}
for i, key in ipairs(KEYS) do values[i] = redis.call('GET', key) end
return {values, redis.call('TIME')}";

/// Writes only if every key is as it was read. Each key has three arguments: the value that was
/// read, the new one, and its lifetime in milliseconds, where 0 deletes it and "" leaves it.
const SWAP: &str = "
for i, key in ipairs(KEYS) do
  if (redis.call('GET', key) or '') ~= ARGV[3 * i - 2] then return 0 end
end
for i, key in ipairs(KEYS) do
  if ARGV[3 * i] == '0' then redis.call('DEL', key)
  elseif ARGV[3 * i] ~= '' then redis.call('SET', key, ARGV[3 * i - 1], 'PX', ARGV[3 * i]) end
end
return 1";

/// The longest pause before a transaction that lost a race is tried again, in microseconds.
const MAX_PAUSE: u32 = 2000;

/// The longest wait for replicas to confirm a write, in milliseconds.
const MAX_REPLICA_WAIT: u128 = 1000;

type Values = Vec<Option<Vec<u8>>>;

/// Replication is asynchronous, so a failover can lose a write and thereby give quota back. An
/// update therefore succeeds only once `replicas` have it, which also shuts out a deposed master
/// whose replicas have left it. A write is still lost if a replica that lacks it is promoted.
pub struct Redis {
    name: String,
    prefix: String,
    /// With Sentinel, the last master that was named.
    server: Server,
    sentinels: Option<Sentinels>,
    replicas: u16,
    /// Whether enough replicas confirmed the last update.
    is_replicated: bool,
}

impl Redis {
    pub fn new(dsn: &str, options: &StoreOptions) -> Result<Self, Error> {
        let (dsn, certificates) = (Dsn::parse(dsn)?, Certificates::read(options)?);
        let sentinels = dsn.sentinels.map(|(master, sentinels)| {
            let secured = sentinels.into_iter().map(|it| certificates.apply(it));
            Ok::<_, Error>(Sentinels::new(master, secured.collect::<Result<_, _>>()?))
        });
        let prefix = options.state_prefix.as_deref().unwrap_or_default();
        Ok(Self {
            server: Server::new(dsn.name.clone(), certificates.apply(dsn.server)?),
            name: dsn.name,
            prefix: format!("{prefix}guard:"),
            replicas: (options.state_replicas).unwrap_or(sentinels.is_some().into()),
            sentinels: sentinels.transpose()?,
            is_replicated: false,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Does `work` once `server` is the master.
    fn on_the_master(
        &mut self,
        deadline: Instant,
        work: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let found = match &mut self.sentinels {
            Some(sentinels) => sentinels.follow(&mut self.server, deadline),
            None => Ok(()),
        };
        let done = found.and_then(|()| work(self));
        if let (Err(_), Some(sentinels)) = (&done, &mut self.sentinels) {
            sentinels.turn_to_the_next();
        }
        done
    }

    /// Waits until enough replicas have all that this connection has written. Too few are no
    /// outage: the master still counts, so no call should pass uncounted.
    fn await_replicas(&mut self, deadline: Instant) -> Result<(), Error> {
        let wanted = self.replicas;
        if wanted == 0 {
            return Ok(());
        }
        let left = deadline.saturating_duration_since(Instant::now());
        // To Redis, 0 means for ever.
        let patience = (left.as_millis() / 2).clamp(1, MAX_REPLICA_WAIT) as u64;
        let mut command = redis::cmd("WAIT");
        let found: u64 = (self.server).send(command.arg(wanted).arg(patience), deadline)?;
        if found < wanted.into() {
            let cause = format!(
                "{found} of its replicas confirmed the count, and {wanted} must; \
                 bring a replica back, or lower --state-replicas"
            );
            return Err(Error::unusable(&self.server.name, cause));
        }
        Ok(())
    }

    fn read(&mut self, keys: &[String], deadline: Instant) -> Result<(Now, Values), Error> {
        let mut command = redis::cmd("EVAL");
        command.arg(READ).arg(keys.len()).arg(keys);
        let (values, (seconds, micros)): (Values, (u64, u64)) =
            self.server.ask(&command, deadline)?;
        if values.len() != keys.len() {
            return Err(Error::unusable(&self.name, "its answer makes no sense"));
        }
        let utc = seconds.saturating_mul(1_000_000).saturating_add(micros);
        Ok((Now { steady: utc, utc }, values))
    }

    fn swap(
        &mut self,
        keys: &[String],
        (now, values): &(Now, Values),
        writes: &[(usize, Write)],
        deadline: Instant,
    ) -> Result<bool, Error> {
        let mut command = redis::cmd("EVAL");
        command.arg(SWAP).arg(keys.len()).arg(keys);
        let mut writes = writes.iter().peekable();
        for (position, read) in values.iter().enumerate() {
            command.arg(read.as_deref().unwrap_or_default());
            match writes.next_if(|(written, _)| *written == position) {
                Some((_, Some((value, expires)))) => command
                    .arg(value)
                    .arg(expires.saturating_sub(now.steady) / 1000 + 1000),
                Some((_, None)) => command.arg("").arg(0),
                None => command.arg("").arg(""),
            };
        }
        self.server.send(&command, deadline)
    }
}

impl CounterStore for Redis {
    fn probe(&mut self, deadline: Instant) -> Result<(), Error> {
        let ping = |redis: &mut Self| redis.server.send(&redis::cmd("PING"), deadline);
        self.on_the_master(deadline, ping)
    }

    fn update(
        &mut self,
        keys: &[Arc<str>],
        deadline: Instant,
        change: &mut Change<'_>,
    ) -> Result<(), Error> {
        let keys: Vec<_> = keys
            .iter()
            .map(|key| format!("{}{key}", self.prefix))
            .collect();
        let mut was_replicated = std::mem::take(&mut self.is_replicated);
        self.on_the_master(deadline, |redis| {
            loop {
                let read = redis.read(&keys, deadline)?;
                let writes = revise(&redis.name, &read.1, read.0, change)?;
                if writes.is_empty() {
                    redis.is_replicated = was_replicated;
                    return Ok(());
                }
                // Otherwise each call that is refused for want of replicas would use up quota.
                if !was_replicated {
                    redis.await_replicas(deadline)?;
                    was_replicated = true;
                }
                // Never sent twice: after a lost answer it is unknown whether it took effect.
                if redis.swap(&keys, &read, &writes, deadline)? {
                    redis.await_replicas(deadline)?;
                    redis.is_replicated = true;
                    return Ok(());
                }
                let pause = getrandom::u32().unwrap_or(0) % MAX_PAUSE;
                std::thread::sleep(Duration::from_micros(pause.into()));
            }
        })
    }
}
