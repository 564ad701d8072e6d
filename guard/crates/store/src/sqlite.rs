//! Counts in the state folder: an SQLite file, and a journal in front of it.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use rusqlite::{OptionalExtension, Transaction, params};

use crate::clock::SharedClock;
use crate::counter_store::{Change, CounterStore, Write, decode, encode, revise};
use crate::database::{Database, Fault};
use crate::error::Error;
use crate::journal::{Journal, discard};
use crate::tallies::Tallies;
use guard_os::state::StateDir;
use guard_policy::limits::Now;

pub const FILE: &str = "counters.db";
pub const JOURNAL: &str = "counters.journal";

const TABLES: &str = "
    CREATE TABLE counters (key TEXT PRIMARY KEY, value BLOB NOT NULL, expires INTEGER NOT NULL);
    CREATE TABLE boots (id TEXT, namespace TEXT, began INTEGER NOT NULL, PRIMARY KEY (id, namespace));";

/// The open journal's id, and each of its counters as it was when it moved there. Guards from
/// before the journal ignore both tables, so they are no new version of the file.
const JOURNAL_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS journal (id INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS journaled (number INTEGER PRIMARY KEY, key TEXT NOT NULL, value BLOB);";

/// Stands in `counters` for a counter that is in the journal. An older guard takes it for a
/// newer format, so it refuses the call and leaves the row alone.
const MOVED: &str = r#"{"version":2}"#;

/// A journal with this many counters is folded before it takes another.
const MAX_JOURNALED: usize = 4096;

// Times are in microseconds.
/// How often counters that nobody touches any more are deleted.
const SWEEP_INTERVAL: u64 = 60_000_000;
/// How long a busy guard goes without checking that its files are in place and have no other user.
const CHECK_INTERVAL: u64 = 1_000;
/// How long a guard keeps the journal open without using it.
const MAX_IDLE: u64 = 600_000_000;

/// Counts that the guards of one state folder share.
///
/// A counter's first use moves it from the database to the [`Journal`], where an update needs no
/// transaction. The journal is folded back when it is full, when a guard ends or has long been
/// idle, and when another program, such as an older guard, opens the database. While that program
/// stays, every update is a transaction, so both count in the same rows.
///
/// A journal counts only while the database names it, and is created and sealed only under the
/// database's write lock. So a guard that dies at any step leaves each count in exactly one place.
pub struct Sqlite {
    pub(crate) database: Database,
    tables: Tables,
    /// The uptime at which the files are to be checked again.
    next_check: u64,
    last_use: u64,
    /// As of the last transaction that succeeded, so that a fault does not cancel the fold.
    has_journal: bool,
}

/// What a transaction works with.
struct Tables {
    state: StateDir,
    name: String,
    prefix: String,
    clock: SharedClock,
    boot: (String, String),
    /// Steady time less uptime.
    began: i64,
    /// Whether this is the first transaction of the boot.
    rebooted: bool,
    next_sweep: u64,
    journal: Option<Journal>,
}

impl Sqlite {
    pub fn new(state: &StateDir, prefix: &str, clock: SharedClock) -> Result<Self, Error> {
        let database = Database::new(state, FILE, TABLES);
        let boot = clock.boot();
        Ok(Self {
            next_check: 0,
            has_journal: false,
            last_use: clock.uptime(),
            tables: Tables {
                state: state.clone(),
                name: database.name(),
                prefix: prefix.to_owned(),
                boot: boot.map_err(|cause| Error::unavailable("the boot id in /proc", cause))?,
                clock,
                began: 0,
                rebooted: false,
                next_sweep: 0,
                journal: None,
            },
            database,
        })
    }

    /// Runs `work` in a transaction, with the journal read to its end, or else folded. `work` is
    /// told whether another program has the database open.
    fn transact<T>(
        &mut self,
        fold: bool,
        deadline: Instant,
        mut work: impl FnMut(&mut Tables, &Transaction<'_>, bool) -> Result<T, Fault>,
    ) -> Result<Option<T>, Error> {
        let tables = &mut self.tables;
        let done = self.database.transact(deadline, |transaction, shared| {
            tables.prepare(transaction)?;
            // A fold must be committed before the journal's file is replaced.
            match tables.follow_journal(transaction, fold || shared)? {
                true => work(tables, transaction, shared).map(Some),
                false => Ok(None),
            }
        });
        match done {
            Ok(_) => self.has_journal = tables.journal.is_some(),
            Err(_) => tables.journal = None,
        }
        done
    }
}

impl CounterStore for Sqlite {
    /// A file that is not there yet is left to the first call, which keeps start-up short.
    fn probe(&mut self, deadline: Instant) -> Result<(), Error> {
        if self.database.exists() {
            self.transact(false, deadline, |_, _, _| Ok(()))?;
        }
        Ok(())
    }

    fn update(
        &mut self,
        keys: &[Arc<str>],
        deadline: Instant,
        change: &mut Change<'_>,
    ) -> Result<(), Error> {
        // Without a rival it takes at most four: to fold, to create, to move and to load.
        let mut transactions = 0;
        while !self.try_update(keys, change)? {
            if transactions > 4 && Instant::now() >= deadline {
                let cause = "other guards keep it busy";
                return Err(Error::unavailable(&self.tables.name, cause));
            }
            transactions += 1;
            let updated = self.transact(false, deadline, |tables, transaction, shared| {
                match shared {
                    true => tables.update_rows(transaction, keys, change)?,
                    false => tables.move_to_journal(transaction, keys)?,
                }
                Ok(shared)
            });
            if updated? == Some(true) {
                break;
            }
        }
        Ok(())
    }

    fn try_update(&mut self, keys: &[Arc<str>], change: &mut Change<'_>) -> Result<bool, Error> {
        let Tables {
            journal: Some(journal),
            clock,
            began,
            ..
        } = &mut self.tables
        else {
            return Ok(false);
        };
        let uptime = clock.uptime();
        if uptime >= self.next_check {
            if !journal.is_in_place() || !self.database.is_undisturbed() {
                return Ok(false);
            }
            self.next_check = uptime + CHECK_INTERVAL;
        }
        if !keys.is_empty() {
            self.last_use = uptime;
        }
        let updated = journal.try_update(keys, || now(clock, *began), change);
        if updated.is_err() {
            self.tables.journal = None;
        }
        updated
    }

    fn has_journal(&self) -> bool {
        self.has_journal
    }

    fn tend_journal(&mut self, ending: bool, deadline: Instant) -> Result<(), Error> {
        let fold = ending || self.tables.clock.uptime() >= self.last_use + MAX_IDLE;
        if self.has_journal() && (fold || !self.try_update(&[], &mut |_, _| {})?) {
            self.transact(fold, deadline, |_, _, _| Ok(()))?;
        }
        Ok(())
    }
}

impl Tables {
    fn journal_path(&self) -> PathBuf {
        self.state.path().join(JOURNAL)
    }

    /// Reads the clock's offset, and deletes expired counters when that is due.
    fn prepare(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        transaction.execute_batch(JOURNAL_TABLES)?;
        let (id, namespace) = &self.boot;
        let mut select =
            transaction.prepare_cached("SELECT began FROM boots WHERE id = ? AND namespace = ?")?;
        let known = select.query_row([id, namespace], |row| row.get(0));
        let known: Option<i64> = known.optional()?;
        self.began = known.unwrap_or(signed(self.clock.utc()) - signed(self.clock.uptime()));
        self.rebooted = known.is_none();
        if self.rebooted {
            transaction.execute("DELETE FROM boots WHERE id <> ?", [id])?;
            let row = params![id, namespace, self.began];
            transaction.execute("INSERT INTO boots VALUES (?, ?, ?)", row)?;
        }
        let now = now(&self.clock, self.began).steady;
        if now >= self.next_sweep {
            transaction.execute("DELETE FROM counters WHERE expires <= ?", [signed(now)])?;
            self.next_sweep = now.saturating_add(SWEEP_INTERVAL);
        }
        Ok(())
    }

    /// Brings `self.journal` up to date with the one that the database names, if it names one.
    /// Folds it, and returns false, if it can take no more or if asked to.
    fn follow_journal(&mut self, transaction: &Transaction<'_>, fold: bool) -> Result<bool, Fault> {
        let known = self.journal.take();
        let mut select = transaction.prepare_cached("SELECT id FROM journal")?;
        let Some(id) = select.query_row([], |row| row.get(0)).optional()? else {
            return Ok(true);
        };
        let id = i64::cast_unsigned(id);
        let journal = match known.filter(|journal| journal.id == id) {
            None => Journal::open(&self.journal_path(), id, self.rebooted)?,
            known => known,
        };
        let Some(mut journal) = journal else {
            discard(&self.journal_path());
            self.fold(transaction, None)?;
            return Ok(false);
        };
        each_journaled(transaction, journal.counters(), |key, value| {
            journal.add(key.strip_prefix(&self.prefix), decode(&self.name, value)?);
            Ok(())
        })?;
        if fold || !journal.is_in_place() || !journal.catch_up(usize::MAX)? {
            self.fold(transaction, Some(journal))?;
            return Ok(false);
        }
        self.journal = Some(journal);
        Ok(true)
    }

    /// Moves every counter back to its row. Without the journal, it goes back as it came.
    fn fold(&self, transaction: &Transaction<'_>, journal: Option<Journal>) -> Result<(), Fault> {
        let latest = journal.map_or(Ok(Tallies::default()), Journal::seal)?;
        let mut latest = latest.unpack();
        each_journaled(transaction, 0, |key, original| {
            let mut tally = (latest.next()).map_or_else(|| decode(&self.name, original), Ok)?;
            tally.expire(now(&self.clock, self.began).steady);
            write_row(transaction, key, encode(&self.name, tally)?)?;
            Ok(())
        })?;
        Ok(transaction.execute_batch("DELETE FROM journal; DELETE FROM journaled")?)
    }

    /// Takes one step towards having `keys` in a journal. The next transaction loads the result,
    /// so that nothing is counted there before it is committed.
    fn move_to_journal(
        &mut self,
        transaction: &Transaction<'_>,
        keys: &[Arc<str>],
    ) -> Result<(), Fault> {
        let Some(journal) = &self.journal else {
            let path = self.journal_path();
            // The last fold must reach the disk before a power cut can find its journal gone.
            let wal = path.with_file_name(format!("{FILE}-wal"));
            let created = getrandom::u64()
                .map_err(std::io::Error::other)
                .and_then(|id| {
                    if path.exists() {
                        File::open(wal)?.sync_data()?;
                    }
                    Journal::create(&path, id).map(|()| id.cast_signed())
                });
            let id = created.map_err(|cause| Error::unavailable(path.display(), cause))?;
            transaction.execute("INSERT INTO journal VALUES (?)", [id])?;
            return Ok(());
        };
        let missing: Vec<_> = keys.iter().filter(|key| !journal.has(key)).collect();
        if !missing.is_empty() && journal.counters() >= MAX_JOURNALED {
            let journal = self.journal.take();
            return self.fold(transaction, journal);
        }
        for (number, key) in (journal.counters() as i64..).zip(missing) {
            let key = format!("{}{key}", self.prefix);
            let value = read_row(transaction, &key)?;
            decode(&self.name, value.as_deref())?;
            let mut insert =
                transaction.prepare_cached("INSERT INTO journaled VALUES (?, ?, ?)")?;
            insert.execute(params![number, key, value])?;
            write_row(transaction, &key, Some((MOVED.to_owned(), u64::MAX)))?;
        }
        Ok(())
    }

    fn update_rows(
        &self,
        transaction: &Transaction<'_>,
        keys: &[Arc<str>],
        change: &mut Change<'_>,
    ) -> Result<(), Fault> {
        let keys = keys.iter().map(|key| format!("{}{key}", self.prefix));
        let keys: Vec<_> = keys.collect();
        let values = keys.iter().map(|key| read_row(transaction, key));
        let values = values.collect::<Result<Vec<_>, _>>()?;
        let now = now(&self.clock, self.began);
        for (position, write) in revise(&self.name, &values, now, change)? {
            write_row(transaction, &keys[position], write)?;
        }
        Ok(())
    }
}

/// Visits the journal's counters from the number `first` on, each with its key and the value that
/// it had when it moved there. Only one is in memory at a time.
fn each_journaled(
    transaction: &Transaction<'_>,
    first: usize,
    mut visit: impl FnMut(&str, Option<&[u8]>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut select = transaction.prepare_cached(
        "SELECT key, CAST(value AS BLOB) FROM journaled WHERE number >= ? ORDER BY number",
    )?;
    let mut rows = select.query([first as i64])?;
    while let Some(row) = rows.next()? {
        let (key, value): (String, Option<Vec<u8>>) = (row.get(0)?, row.get(1)?);
        visit(&key, value.as_deref())?;
    }
    Ok(())
}

fn read_row(transaction: &Transaction<'_>, key: &str) -> rusqlite::Result<Option<Vec<u8>>> {
    transaction
        .prepare_cached("SELECT CAST(value AS BLOB) FROM counters WHERE key = ?")?
        .query_row([key], |row| row.get(0))
        .optional()
}

fn write_row(transaction: &Transaction<'_>, key: &str, write: Write) -> rusqlite::Result<usize> {
    match write {
        Some((value, expires)) => transaction
            .prepare_cached("INSERT OR REPLACE INTO counters VALUES (?, ?, ?)")?
            .execute(params![key, value, signed(expires)]),
        None => transaction
            .prepare_cached("DELETE FROM counters WHERE key = ?")?
            .execute([key]),
    }
}

/// Steady time is the date as first seen in this boot, plus the uptime since. Every process gets
/// the same, and only a reboot makes it follow the date again.
fn now(clock: &SharedClock, began: i64) -> Now {
    Now {
        steady: clock.uptime().saturating_add_signed(began),
        utc: clock.utc(),
    }
}

fn signed(time: u64) -> i64 {
    time.try_into().unwrap_or(i64::MAX)
}
