//! Reads what an entry asks to have done to results.

use guard_types::results::ResultRules;

use super::limit::is_unlimited;
use super::values::Fields;
use super::{Reader, keys};
use crate::document::Node;
use crate::entry::Entry;
use crate::model::Policy;
use crate::section::Section;

impl Reader {
    pub(super) fn result_rules(&self, fields: &Fields<'_>, entry: &mut Entry) {
        if !entry.is_for_tools() {
            self.refuse(fields, &["max_result_size"], "for anything but a tool");
        } else if let Some(node) = fields.get("max_result_size") {
            entry.max_result_size = Some(self.result_size(node));
        }
        if entry.id.starts_with("/methods/") || entry.id.starts_with("/server_requests/") {
            let place = "for anything but a tool, a resource or a prompt";
            self.refuse(fields, &["redact_results"], place);
        } else if let Some(node) = fields.get("redact_results") {
            entry.redacts_results = self.word(node, keys::BOOLEANS);
        }
    }

    fn result_size(&self, node: &Node) -> Option<u32> {
        if is_unlimited(node) {
            return None;
        }
        self.setting(node, |text| {
            let bytes = guard_types::size::parse(&text.replace('_', ""));
            (bytes.and_then(|bytes| u32::try_from(bytes).ok()))
                .filter(|bytes| *bytes >= ResultRules::MIN_SIZE)
                .ok_or("write a size from 1KiB to under 4GiB, such as 32KiB, or `unlimited`")
        })
    }
}

pub(super) fn strictest(policy: &Policy) -> ResultRules {
    let entries = policy.sections().into_iter().flat_map(Section::iter);
    let asked = entries.map(|(_, entry)| ResultRules {
        max_size: entry.max_result_size.flatten(),
        redacts: entry.redacts_results == Some(true),
    });
    asked.fold(ResultRules::default(), ResultRules::and)
}
