//! Reads what a policy says beside its entries: targets, approvals and the like.

use std::path::PathBuf;

use super::Reader;
use super::keys;
use super::values::Fields;
use crate::diagnostic::Finding;
use crate::document::{Member, Node};
use crate::model::{ApprovalSettings, Policy, Webhook};
use guard_types::ranges::WriteLimits;
use guard_types::scope::{AttachCap, Selector, TargetRule};

const SELECTORS: [&str; 5] = ["pid", "cgroup", "unit", "container", "executable"];

impl Reader {
    pub(super) fn settings(&self, fields: &Fields<'_>, policy: &mut Policy) {
        for Member { key, value, .. } in fields.members {
            match key.as_str() {
                "targets" => {
                    let targets = self.each(value, |item| self.target(item));
                    policy.scope.targets.extend(targets.into_iter().flatten());
                }
                "attach_cap" => policy.scope.attach_cap = self.attach_cap(value),
                "journal" => policy.scope.journal = self.word(value, keys::BOOLEANS) == Some(true),
                "hide_denied" => {
                    policy.hides_denied = self.word(value, keys::BOOLEANS) == Some(true);
                }
                "sandbox" => {
                    let sandbox = self.sandbox(value).unwrap_or_default();
                    policy.sandbox.get_or_insert_default().extend(sandbox);
                }
                "sandbox_needs" => policy
                    .sandbox_needs
                    .extend(self.sandbox_needs(value).unwrap_or_default()),
                "tripwire" => policy.tripwire = self.count(value, 1),
                "pinning" => policy.pinning = self.word(value, keys::PINNINGS).unwrap_or_default(),
                "approvals" => self.approvals(value, &mut policy.approvals),
                // Rules that were indented too far would otherwise vanish into it.
                "description" | "$schema" if !value.is_null() => drop(self.text(value)),
                _ => {}
            }
        }
    }

    fn target(&self, node: &Node) -> Option<TargetRule> {
        let fields = self.fields(node, &keys::TARGET)?;
        let selector = self.selector(&fields);
        let rights = fields.get("rights").map(|node| self.rights(node));
        let writes = self.write_limits(&fields);
        let children = fields
            .get("children")
            .and_then(|node| self.word(node, keys::BOOLEANS));
        let lifetime = fields.get("for").and_then(|node| self.duration(node));
        let (writes, rights) = (writes?, rights.map_or(Some(None), |read| read.map(Some))?);
        let rights = writes.rights(rights).map_or_else(
            |why| {
                self.fail(
                    &fields.span,
                    why,
                    "change `rights`, `ranges` or `writes_per_minute`",
                )
            },
            Some,
        );
        Some(TargetRule {
            selector: selector?,
            rights: rights?,
            children: children.unwrap_or(false),
            lifetime,
            writes,
        })
    }

    fn write_limits(&self, fields: &Fields<'_>) -> Option<WriteLimits> {
        let range = |node: &Node| match self.text(node)?.parse() {
            Ok(range) => Some(range),
            Err(why) => self.fail(&node.span, "this is not a range", why),
        };
        let ranges = fields
            .get("ranges")
            .map(|node| self.each_or_one(node, range));
        let cap = fields
            .get("writes_per_minute")
            .map(|node| self.count(node, 1));
        Some(WriteLimits {
            ranges: ranges.unwrap_or(Some(Vec::new()))?,
            writes_per_minute: cap.flatten(),
        })
    }

    fn selector(&self, fields: &Fields<'_>) -> Option<Selector> {
        let given: Vec<_> = SELECTORS
            .iter()
            .filter_map(|key| fields.member(key))
            .collect();
        let [Member { key, value, .. }] = given[..] else {
            let suggestion = format!("give exactly one of: {}", SELECTORS.join(", "));
            return self.fail(
                &fields.span,
                "a target selects processes in one way",
                suggestion,
            );
        };
        let name = |node: &Node| Some(self.name(self.text(node)?, &node.span)?.to_owned());
        let path = || match PathBuf::from(name(value)?) {
            path if path.is_absolute() => Some(path),
            _ => self.fail(
                &value.span,
                "this path is not absolute",
                "start it with `/`",
            ),
        };
        if key != "executable" {
            self.refuse_beside(fields, key, &["user"]);
        }
        Some(match (key.as_str(), fields.get("user")) {
            ("pid", _) => Selector::Pid(self.count::<i32>(value, 1)?.unsigned_abs()),
            ("cgroup", _) => Selector::Cgroup(path()?),
            ("unit", _) => Selector::Unit(name(value)?),
            ("container", _) => Selector::Container(name(value)?),
            (_, Some(user)) => Selector::Executable {
                path: path()?,
                user: name(user)?,
            },
            (_, None) => {
                let suggestion = "add `user`: one interpreter runs everybody's scripts";
                return self.fail(&value.span, "an executable needs a user", suggestion);
            }
        })
    }

    fn attach_cap(&self, node: &Node) -> Option<AttachCap> {
        let fields = self.fields(node, &keys::ATTACH_CAP)?;
        let (max, window) = self.max_and_window(&fields)?;
        match u32::try_from(max) {
            Ok(max) if max <= AttachCap::CEILING => Some(AttachCap { max, window }),
            _ => {
                let message = format!(
                    "the kernel counts at most {} attaches in a window",
                    AttachCap::CEILING
                );
                self.fail(
                    &fields.get("max")?.span,
                    message,
                    "use a lower `max` with a shorter `window`",
                )
            }
        }
    }

    fn approvals(&self, node: &Node, settings: &mut ApprovalSettings) {
        let members = self
            .fields(node, &keys::APPROVALS)
            .map(|fields| fields.members);
        for Member { key, value, .. } in members.unwrap_or_default() {
            let duration = || self.duration(value).unwrap_or_default();
            match key.as_str() {
                "timeout" => settings.timeout = duration(),
                "hold" => settings.hold = duration(),
                "dedupe_window" => settings.dedupe_window = duration(),
                "target_lifetime" => settings.target_lifetime = duration(),
                "notify" => settings.webhook = self.webhook(value),
                _ => {}
            }
        }
    }

    fn webhook(&self, notify: &Node) -> Option<Webhook> {
        let node = self.fields(notify, &keys::NOTIFY)?.get("webhook")?;
        let fields = self.fields(node, &keys::WEBHOOK)?;
        let node = fields.get("url")?;
        let url = self.text(node)?.trim();
        let is_web = |url: http::Uri| {
            matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some()
        };
        if !url.parse().is_ok_and(is_web) {
            return self.fail(
                &node.span,
                "this is not a web address",
                "write one that starts with https://",
            );
        }
        let secret_env = fields.get("secret_env").and_then(|node| {
            let name = self.name(self.text(node)?, &node.span)?;
            if !name.starts_with("GUARD_") {
                let message = "a launched backend inherits this variable, and so the secret";
                self.report(Finding::warning(
                    &node.span,
                    message,
                    format!("name it `GUARD_{name}`"),
                ));
            }
            Some(name)
        });
        Some(Webhook {
            url: url.to_owned(),
            secret_env: secret_env.map(str::to_owned),
        })
    }
}
