//! What each of the builder's controls does to a policy's text.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::draft::Draft;
use super::form::Form;
use crate::catalog::{Listing, Tool, argument_path, can_name};
use guard_policy::edit::Editor;
use guard_policy::{Policy, Verdict, presets};

/// The keys of `sandbox` that hold a list, and those that hold one value.
pub const SANDBOX_LISTS: [&str; 3] = ["write", "read", "connect"];
pub const SANDBOX_LIMITS: [&str; 3] = ["memory", "processes", "cpus"];

/// What a policy does with every call of a tool.
#[derive(Clone, Copy, PartialEq)]
pub enum Stance {
    Allow,
    Ask,
    Deny,
    Hide,
}

impl Stance {
    pub const ALL: [Self; 4] = [Self::Allow, Self::Ask, Self::Deny, Self::Hide];

    pub fn word(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Ask => "ask",
            Self::Deny => "deny",
            Self::Hide => "hide",
        }
    }

    pub fn of(policy: &Policy, tool: &str) -> Self {
        let (is_listed, entries) = policy.tools.find(tool);
        let rules = entries.flat_map(|entry| entry.action.iter().chain(&entry.rules));
        let mut always = rules
            .filter(|rule| rule.condition.is_always())
            .map(|it| it.verdict);
        if policy.hides(tool) {
            Self::Hide
        } else if !(is_listed || policy.allows_unlisted)
            || always.clone().any(|it| it == Verdict::DenyIf)
        {
            Self::Deny
        } else if always.any(|it| matches!(it, Verdict::ApproveIf { .. })) {
            Self::Ask
        } else {
            Self::Allow
        }
    }
}

/// The path of the limit that the builder's own controls stand for.
pub fn own_limit(editor: &Editor, tool: &str) -> Option<Vec<String>> {
    let path = |rest: &[&str]| {
        ["tools", tool]
            .iter()
            .chain(rest)
            .map(|it| it.to_string())
            .collect()
    };
    let entry = editor.get(&["tools", tool]);
    if entry.get("rate_limit").is_some() {
        return Some(path(&["rate_limit"]));
    }
    let mut limits = entry["limits"].as_array()?.iter();
    let index = limits.position(|limit| limit["counter"] == counter_of(tool))?;
    Some(path(&["limits", &index.to_string()]))
}

fn counter_of(tool: &str) -> String {
    format!("{tool}_rate")
}

/// Carries out the control that `form` names in its field `change`. Returns what the operator
/// should know of it.
pub fn apply(draft: &mut Draft, form: &Form) -> Result<Option<String>> {
    let (tool, before) = (form.get("tool"), draft.policy().clone());
    // Any entry lists a tool, so one that is made for an argument must keep the tool denied.
    let stays_denied = ["test", "log"].contains(&form.get("change"))
        && !(before.allows_unlisted || before.tools.find(tool).0);
    let mut wanted = None;
    let change: &dyn Fn(&mut Editor) -> Result<()> = match form.get("change") {
        "stance" => {
            let stance = Stance::ALL
                .into_iter()
                .find(|it| it.word() == form.get("stance"));
            wanted = Some(stance.context("choose allow, ask, deny or hide")?);
            &move |editor| wanted.map_or(Ok(()), |it| set_stance(editor, named(tool)?, it))
        }
        "limit" => &|editor| set_limit(editor, named(tool)?, form),
        "elicit" => &|editor| {
            switch(
                editor,
                &["tools", named(tool)?, "elicit"],
                true.into(),
                form,
            )
        },
        "test" => &|editor| add_test(editor, named(tool)?, form),
        "log" => &|editor| {
            let (path, name) = (
                ["tools", named(tool)?, "log_arguments"],
                form.get("argument"),
            );
            match form.filled("on") {
                Some(_) => Ok(editor.push(&path, name)?),
                None => remove_items(editor, &path, |item| item == name),
            }
        },
        "default" | "extends" => &|editor| {
            let key = form.get("change");
            // With no preset, nothing else would say what becomes of other tools.
            if !editor.has(&["default"]) && form.filled("value").is_none() {
                editor.set(&["default"], "deny")?;
            }
            set_or_remove(editor, &[key], form.filled("value").map(Value::from))
        },
        "target" => &|editor| add_target(editor, form),
        "sandbox" => &|editor| switch(editor, &["sandbox"], json!({}), form),
        "opening" => &|editor| {
            let list = SANDBOX_LISTS.into_iter().find(|it| *it == form.get("list"));
            let value = form.filled("value").context("fill in what to open")?;
            Ok(editor.push(&["sandbox", list.context("no such list")?], value)?)
        },
        "resources" => &|editor| {
            let mut keys = SANDBOX_LIMITS.into_iter();
            keys.try_for_each(|key| {
                set_or_remove(editor, &["sandbox", key], form.filled(key).map(literal))
            })
        },
        "remove" => &|editor| remove(editor, form),
        other => bail!("the builder has no control {other:?}"),
    };
    let change = |editor: &mut Editor| {
        change(editor)?;
        if stays_denied {
            editor.set(&["tools", tool, "action"], "deny")?;
        }
        Ok(())
    };
    draft.edit(change, |policy| {
        let actual = Stance::of(policy, tool);
        ensure!(
            wanted.is_none_or(|wanted| wanted == actual),
            "a pattern, a rule or the extended preset would still {} this tool; edit the text",
            actual.word().replace("ask", "ask about")
        );
        Ok(())
    })?;
    let ["tools", tool, ..] = form.all("path").collect::<Vec<_>>()[..] else {
        return Ok(None);
    };
    let mut entries = draft.policy().tools.find(tool).1;
    let is_free = Stance::of(draft.policy(), tool) == Stance::Allow
        && entries.all(|entry| entry.rules.is_empty() && entry.limits.is_empty());
    Ok(is_free.then(|| format!("{tool} is now allowed with no rule and no limit.")))
}

fn named(tool: &str) -> Result<&str> {
    ensure!(can_name(tool), "a policy cannot name {tool:?} exactly");
    Ok(tool)
}

fn set_stance(editor: &mut Editor, tool: &str, stance: Stance) -> Result<()> {
    let key = |key| ["tools", tool, key];
    remove_items(editor, &["hide"], |item| item == tool)?;
    if stance == Stance::Hide {
        return Ok(editor.push(&["hide"], tool)?);
    }
    if stance != Stance::Deny {
        // PolicyLayer's way to deny a tool.
        let is_always = |rule: &Value| rule["conditions"].as_array().is_none_or(Vec::is_empty);
        remove_items(editor, &key("deny_if"), is_always)?;
    }
    if stance != Stance::Ask {
        editor.remove(&key("approval_timeout"))?;
        editor.remove(&key("elicit"))?;
    }
    let needs_action = editor.has(&key("action")) || editor.has(&["extends"]);
    match stance {
        Stance::Ask => editor.set(&key("action"), "require_approval")?,
        Stance::Allow if !needs_action => list(editor, tool)?,
        _ => editor.set(&key("action"), stance.word())?,
    }
    Ok(())
}

/// Gives the tool an entry, if it has none.
fn list(editor: &mut Editor, tool: &str) -> Result<()> {
    if !editor.has(&["tools", tool]) {
        editor.set(&["tools", tool], json!({}))?;
    }
    Ok(())
}

fn set_limit(editor: &mut Editor, tool: &str, form: &Form) -> Result<()> {
    let max: u64 = form.number("max")?;
    let terms = json!({"window": form.get("window"), "max": max, "scope": form.get("scope")});
    let Some(path) = own_limit(editor, tool) else {
        let mut limit = Map::from_iter([("counter".to_owned(), counter_of(tool).into())]);
        limit.extend(terms.as_object().cloned().unwrap_or_default());
        return Ok(editor.push(&["tools", tool, "limits"], limit)?);
    };
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    if !editor.get(&path).is_object() {
        return Ok(editor.set(&path, terms)?);
    }
    for (key, value) in terms.as_object().into_iter().flatten() {
        editor.set(&[&path[..], &[key]].concat(), value.clone())?;
    }
    Ok(())
}

fn add_test(editor: &mut Editor, tool: &str, form: &Form) -> Result<()> {
    let (test, text) = (form.get("test"), form.get("value").trim());
    ensure!(
        !text.is_empty() || test == "gdb_expression",
        "fill in a value for this rule"
    );
    let items = || {
        text.split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
    };
    // The schema says whether 7 is a number or text.
    let typed = |text: &str| match form.get("type") {
        "string" => Value::from(text),
        _ => literal(text),
    };
    let range = |item: &str| match item.split_once('-') {
        Some((first, last)) => json!([literal(first.trim()), literal(last.trim())]),
        None => item.into(),
    };
    let value = match test {
        "eq" | "neq" => typed(text),
        "in" | "not_in" => items().map(typed).collect(),
        "in_range" | "gdb_writes" => items().map(range).collect(),
        "under" | "host_in" | "gdb_commands" | "lldb_commands" | "pid" => items().collect(),
        "regex" | "not_regex" => form.get("value").into(),
        "gdb_expression" => "pure".into(),
        _ => literal(text),
    };
    let path = ["tools", tool, "arguments", form.get("argument"), test];
    ensure!(
        !editor.has(&path) || editor.get(&path) == value,
        "this argument has a `{test}` rule already, which this would replace; remove that first"
    );
    Ok(editor.set(&path, value)?)
}

fn add_target(editor: &mut Editor, form: &Form) -> Result<()> {
    let rights: Vec<_> = form.all("rights").collect();
    ensure!(!rights.is_empty(), "choose at least one right");
    let (selector, value) = (
        form.get("selector"),
        form.filled("value").context("fill in the target")?,
    );
    let members = [
        (
            selector,
            Some(if selector == "pid" {
                literal(value)
            } else {
                value.into()
            }),
        ),
        ("user", form.filled("user").map(Value::from)),
        ("rights", Some(rights.into())),
        ("children", form.filled("descendants").map(|_| true.into())),
        ("for", form.filled("for").map(Value::from)),
    ];
    let target = members
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)));
    Ok(editor.push(&["targets"], target.collect::<Value>())?)
}

/// Removes the value at `path`, if it is still the one that the page showed.
fn remove(editor: &mut Editor, form: &Form) -> Result<()> {
    let path: Vec<_> = form.all("path").collect();
    ensure!(
        form.get("was").parse().ok() == Some(editor.get(&path)),
        "the draft has been changed meanwhile; try again"
    );
    editor.remove(&path)?;
    // An empty map can mean something: an argument that is named, or a tool that is listed.
    let above = path.split_last().map_or(&[][..], |(_, above)| above);
    drop_if_empty_list(editor, above)
}

fn remove_items(editor: &mut Editor, list: &[&str], picks: impl Fn(&Value) -> bool) -> Result<()> {
    let items = editor.get(list);
    let picked = items
        .as_array()
        .map_or(&[][..], Vec::as_slice)
        .iter()
        .enumerate()
        .rev();
    for (index, _) in picked.filter(|(_, item)| picks(item)) {
        editor.remove(&[list, &[&index.to_string()]].concat())?;
        drop_if_empty_list(editor, list)?;
    }
    Ok(())
}

fn drop_if_empty_list(editor: &mut Editor, path: &[&str]) -> Result<()> {
    if editor.get(path) == json!([]) {
        editor.remove(path)?;
    }
    Ok(())
}

/// For a checkbox, whose field `on` is sent only when it is ticked.
fn switch(editor: &mut Editor, path: &[&str], on: Value, form: &Form) -> Result<()> {
    match form.filled("on") {
        Some(_) if on.is_object() && editor.has(path) => Ok(()),
        ticked => set_or_remove(editor, path, ticked.map(|_| on)),
    }
}

fn set_or_remove(editor: &mut Editor, path: &[&str], value: Option<Value>) -> Result<()> {
    Ok(match value {
        Some(value) => editor.set(path, value),
        None => editor.remove(path),
    }?)
}

/// A number or a boolean where the text is one, and otherwise the text.
fn literal(text: &str) -> Value {
    let parsed = text
        .parse()
        .ok()
        .filter(|it: &Value| it.is_number() || it.is_boolean());
    parsed.unwrap_or_else(|| text.into())
}

/// The part of a policy that is recommended for one tool: its preset's entry with the counters
/// that it uses, or else what `guard scan` drafts for its class.
pub fn recommended(listing: &Listing, tool: &Tool) -> Result<Value> {
    let (rating, name) = (&tool.rating, tool.rating.name.as_str());
    let Some(text) = listing
        .preset
        .filter(|_| !rating.guessed)
        .and_then(presets::text)
    else {
        let mut entry: Value = rating.rule().into_iter().collect();
        for key in rating.pids.iter().filter_map(|name| argument_path(name)) {
            entry["arguments"][key] = json!({"pid": rating.pid_right()});
        }
        return Ok(json!({"tools": {name: entry}}));
    };
    let preset = Editor::open("preset", text.to_owned())?;
    let mut entry = preset
        .get(&["tools", name])
        .as_object()
        .cloned()
        .unwrap_or_default();
    entry.retain(|key, _| !["risk", "description"].contains(&key.as_str()));
    // What the preset charges every tool is part of what it says of this one.
    if let Value::Array(shared) = preset.get(&["all_tools", "limits"]) {
        let own = entry.entry("limits").or_insert_with(|| json!([]));
        own.as_array_mut()
            .into_iter()
            .for_each(|own| own.extend(shared.clone()));
    }
    // So is what it logs of them.
    let size = preset.get(&["all_tools", "log_bytes"]);
    if entry.contains_key("log_arguments") && !size.is_null() {
        entry.entry("log_bytes").or_insert(size);
    }
    if let Value::Object(shared) = preset.get(&["all_tools", "failed_if"])
        && let Value::Object(own) = entry.entry("failed_if").or_insert_with(|| json!({}))
    {
        own.extend(shared);
    }
    let mut part = json!({});
    for limit in entry
        .get("limits")
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
    {
        let counter = limit.as_str().or(limit["counter"].as_str());
        if let Some(counter) = counter.filter(|it| preset.has(&["counters", it])) {
            part["counters"][counter] = preset.get(&["counters", counter]);
        }
    }
    part["tools"][name] = entry.into();
    Ok(part)
}

/// Adds the recommended rule to what the draft says of the tool, and lifts a denial or a hiding.
pub fn recommend(draft: &mut Draft, listing: &Listing, tool: &Tool) -> Result<()> {
    let (mut part, name) = (recommended(listing, tool)?, named(&tool.rating.name)?);
    let is_refused = part["tools"][name]["action"] == "deny";
    let change = |editor: &mut Editor| {
        remove_items(editor, &["hide"], |item| item == name)?;
        if !tool.rating.guessed && editor.get(&["extends"]).as_str() == listing.preset {
            part = json!({});
        }
        if part["tools"][name].get("action").is_none()
            && editor.get(&["tools", name, "action"]) == "deny"
        {
            for key in ["action", "on_deny", "reason"] {
                editor.remove(&["tools", name, key])?;
            }
        }
        // A counter that the draft has tuned stays as it is.
        if let Some(Value::Object(counters)) = part.get_mut("counters") {
            counters.retain(|counter, _| !editor.has(&["counters", counter]));
        }
        merge(editor, &[], &part)
    };
    draft.edit(change, |policy| {
        let stance = Stance::of(policy, name);
        ensure!(
            is_refused || matches!(stance, Stance::Allow | Stance::Ask),
            "a pattern, a rule or the extended preset would still {} this tool; edit the text",
            stance.word()
        );
        Ok(())
    })
}

/// A value that the draft has stays, since it may be the stricter. Only `action` is replaced, and
/// only lists that tighten or log as they grow are added to.
fn merge(editor: &mut Editor, path: &[&str], part: &Value) -> Result<()> {
    const GROWING: [&str; 5] = [
        "limits",
        "require",
        "deny_if",
        "approve_if",
        "log_arguments",
    ];
    let key = if let ["tools", _, key] = path {
        *key
    } else {
        ""
    };
    match (part, editor.get(path)) {
        (Value::Object(members), Value::Object(_)) => {
            (members.iter()).try_for_each(|(key, it)| merge(editor, &[path, &[key]].concat(), it))
        }
        (Value::Array(items), Value::Array(present)) if GROWING.contains(&key) => {
            let mut missing = items.iter().filter(|item| !present.contains(item));
            Ok(missing.try_for_each(|item| editor.push(path, item.clone()))?)
        }
        (_, present) if present.is_null() || key == "action" => Ok(editor.set(path, part.clone())?),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Catalog;
    use guard_os::state::StateDir;
    use guard_policy::engine::{Kind, Trail};

    #[test]
    fn each_presets_recommendations_add_up_to_its_own_stances_and_limits() {
        let scratch = tempfile::tempdir().unwrap();
        let state = StateDir::open(Some(&scratch.path().join("state"))).unwrap();
        for origin in Catalog::read(&state).unwrap().origins() {
            let listing = Catalog::read(&state)
                .unwrap()
                .listing(&origin.key())
                .unwrap();
            let source = guard_policy::Source::Preset(listing.preset.unwrap().to_owned());
            let preset = guard_policy::load(&source).unwrap();
            for tool in &listing.tools {
                let name = &tool.rating.name;
                let mut draft = Draft::open(&state, &scratch.path().join("new.yaml")).unwrap();
                recommend(&mut draft, &listing, tool).unwrap_or_else(|why| panic!("{name}: {why}"));
                let once = draft.text().to_owned();
                recommend(&mut draft, &listing, tool).unwrap();
                assert_eq!(draft.text(), once);
                let gist = |policy: &Policy| {
                    let (_, entries) = policy.tools.find(name);
                    let rules = entries
                        .clone()
                        .flat_map(|it| &it.rules)
                        .map(|it| it.condition.to_string());
                    let limits = entries
                        .flat_map(|it| &it.limits)
                        .map(|it| format!("{} {:?}", it.max, it.counter));
                    let trail = Trail::of([policy], Kind::Tool, name);
                    let failure = json!({"structuredContent": {"success": false}});
                    (
                        trail.keeps("command").then(|| trail.whole_bytes()),
                        trail.failure_signs().are_in(&failure),
                        Stance::of(policy, name).word(),
                        rules.chain(limits).collect::<Vec<_>>(),
                    )
                };
                assert_eq!(gist(draft.policy()), gist(&preset), "{once}");
            }
        }
    }
}
