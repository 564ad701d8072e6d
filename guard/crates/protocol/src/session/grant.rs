//! What all the sessions and stateless requests of one grant share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use guard_types::results::ResultRules;
use guard_types::sync::lock;
use serde_json::Value;

use crate::Message;
use crate::mcp_headers::Mark;
use crate::rounds::{Round, Rounds};

/// Past this many tasks, the oldest is forgotten.
const MAX_TASKS: usize = 4096;
const MAX_MARKED_TOOLS: usize = 16_384;

/// A stateless client comes back on any connection, so its tasks, its unfinished multi-round
/// calls and its memory budget belong to its grant and not to a session.
///
/// A call that became a task is still running. Its admission `A` is kept here until any session
/// sees the task end, its lifetime passes, or the session that created it ends.
pub struct Grant<A> {
    pub name: Arc<str>,
    /// Whether other grants may use the same server.
    has_neighbours: bool,
    /// The bytes that wait for a decision.
    waiting: Arc<AtomicUsize>,
    rounds: Mutex<Rounds>,
    tasks: Mutex<HashMap<String, Task<A>>>,
    /// The arguments that each tool mirrors in headers. `None` until a list has been seen.
    marks: Mutex<Option<HashMap<String, Vec<Mark>>>>,
}

pub(super) struct Task<A> {
    pub created: Instant,
    pub expires: Instant,
    /// The label of the session that created it.
    pub session: Arc<str>,
    /// Those of the call that became this task.
    pub result_rules: ResultRules,
    /// Gone once the task has ended.
    pub admission: Option<A>,
}

/// A part of a grant's budget for waiting messages, which is given back on drop.
pub struct Share(Arc<AtomicUsize>, usize);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl<A> Grant<A> {
    pub fn new(name: &str, has_neighbours: bool) -> Self {
        Self {
            name: name.into(),
            has_neighbours,
            waiting: Arc::default(),
            rounds: Mutex::default(),
            tasks: Mutex::default(),
            marks: Mutex::default(),
        }
    }

    pub(super) fn share(&self, size: usize, limit: usize) -> Option<Share> {
        let total = self.waiting.fetch_add(size, Ordering::Relaxed) + size;
        Some(Share(self.waiting.clone(), size)).filter(|_| total <= limit)
    }

    pub(super) fn begin_round(&self, request: &Message, now: Instant) -> Round {
        lock(&self.rounds).begin(request, now)
    }

    pub(super) fn end_round(&self, round: Round, response: &Message, now: Instant) {
        lock(&self.rounds).end(round, response, now);
    }

    /// Makes the task this grant's. Returns the admission of a task that it displaces.
    pub(super) fn adopt_task(&self, id: &str, task: Task<A>) -> Option<A> {
        let mut tasks = lock(&self.tasks);
        if let Some(namesake) = tasks.insert(id.to_owned(), task) {
            return namesake.admission;
        }
        let age = |task: &Task<A>| (task.admission.is_some(), task.created);
        let others = tasks.iter().filter(|(other, _)| *other != id);
        let oldest = (tasks.len() > MAX_TASKS).then(|| others.min_by_key(|(_, task)| age(task)));
        let oldest = oldest??.0.clone();
        tasks.remove(&oldest)?.admission
    }

    pub(super) fn owns_task(&self, id: &str) -> bool {
        !self.has_neighbours || lock(&self.tasks).contains_key(id)
    }

    pub(super) fn result_rules_of(&self, task: &str) -> Option<ResultRules> {
        Some(lock(&self.tasks).get(task)?.result_rules)
    }

    pub(super) fn end_task(&self, id: &str) -> Option<A> {
        lock(&self.tasks).get_mut(id)?.admission.take()
    }

    pub(super) fn end_tasks(&self, chosen: impl Fn(&Task<A>) -> bool) -> Vec<A> {
        let mut tasks = lock(&self.tasks);
        let ended = tasks.values_mut().filter(|task| chosen(task));
        ended.filter_map(|task| task.admission.take()).collect()
    }

    /// The admissions of the tasks that are overdue, to be settled as lost, and when to ask again.
    pub fn expire(&self, now: Instant) -> (Vec<A>, Option<Instant>) {
        let overdue = self.end_tasks(|task| task.expires <= now);
        let tasks = lock(&self.tasks);
        let running = tasks.values().filter(|task| task.admission.is_some());
        (overdue, running.map(|task| task.expires).min())
    }

    pub fn saw_tool(&self, name: &str, definition: &Value) {
        let mut marks = lock(&self.marks);
        let tools = marks.get_or_insert_default();
        let found = Mark::all_in(definition);
        if found.is_empty() {
            tools.remove(name);
        } else if tools.len() < MAX_MARKED_TOOLS || tools.contains_key(name) {
            tools.insert(name.to_owned(), found);
        }
    }

    /// `None` if no tool list has been seen yet.
    pub fn marks(&self, tool: &str) -> Option<Vec<Mark>> {
        let marks = lock(&self.marks);
        Some(marks.as_ref()?.get(tool).cloned().unwrap_or_default())
    }
}
