//! What the log keeps of a request, and of how it ended.

use std::sync::Arc;

use serde_json::Value;

use super::{Kind, result_bodies};
use crate::condition::Call;
use crate::entry::{Entry, FailureSign};
use crate::gdb::Class;
use crate::model::Policy;
use crate::wildcard::matches;

/// All that one or more policies ask the log to keep of a request.
///
/// Each policy can only add to it. So with the guard's policy among them, a grant's own policy
/// cannot log less than the guard's does.
pub struct Trail<'a>(Vec<&'a Entry>);

impl<'a> Trail<'a> {
    pub fn of(policies: impl IntoIterator<Item = &'a Policy>, kind: Kind, name: &str) -> Self {
        let entries = (policies.into_iter()).flat_map(|policy| policy.section(kind).find(name).1);
        let asks = |entry: &&Entry| {
            entry.log_bytes > 0
                || !entry.logged.is_empty()
                || entry.typed().next().is_some()
                || !entry.failure_signs.is_empty()
        };
        Self(entries.filter(asks).collect())
    }

    /// Whether the log keeps the value of the top-level `argument`.
    pub fn keeps(&self, argument: &str) -> bool {
        (self.0.iter().flat_map(|entry| &entry.logged)).any(|pattern| matches(pattern, argument))
    }

    /// The size up to which a kept value stays whole, or zero for the log's own.
    pub fn whole_bytes(&self) -> usize {
        (self.0.iter().map(|entry| entry.log_bytes).max()).unwrap_or(0)
    }

    /// The classes of the typed commands in `arguments`, each once. A text that cannot be read as
    /// commands is [`Class::Unknown`].
    pub fn classes(&self, arguments: &Value) -> Vec<Class> {
        let (mut call, mut classes) = (Call::new(arguments), Vec::new());
        for (path, debugger) in self.0.iter().flat_map(|entry| entry.typed()) {
            classes.extend(call.classify(path, debugger).err().map(|_| Class::Unknown));
        }
        classes.extend(call.commands().map(|command| command.class));
        classes.sort_unstable();
        classes.dedup();
        classes
    }

    pub fn failure_signs(&self) -> FailureSigns {
        let signs = self.0.iter().flat_map(|entry| &entry.failure_signs);
        FailureSigns(signs.cloned().collect())
    }
}

/// The ways in which a server says, inside a successful result, that a call has failed.
#[derive(Debug, Default)]
pub struct FailureSigns(Vec<Arc<FailureSign>>);

impl FailureSigns {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `result`, the result of a tool call, shows one of them.
    pub fn are_in(&self, result: &Value) -> bool {
        let mut is_shown = false;
        for body in result_bodies(result) {
            for FailureSign { path, value } in self.0.iter().map(Arc::as_ref) {
                // A body of another shape shows nothing.
                drop(path.each(&body, |found| {
                    is_shown |= value.equals(found) == Ok(true);
                    Ok(())
                }));
            }
        }
        is_shown
    }
}
