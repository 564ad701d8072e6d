//! `guard learn`: a policy that allows what `run --observe` saw, with room for more of the same.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use serde::Serialize;
use serde_json::{Map, json};

use super::draft::{ANY_ID, Destination, Draft, argument_key};
use super::needs::Needs;
use crate::catalog::risk::{self, Tool};
use crate::console::parse_time;
use guard_audit::{Call, CallKind, Decision, Event, KernelDenial, Reader, Record};
use guard_os::state::StateDir;
use guard_policy::engine::is_housekeeping;
use guard_policy::{Effect, Kind, Policy};

/// A minute, and the time by which a record can trail the counting of its call.
const WINDOW: Duration = Duration::from_secs(61);

/// A limit is this many times the busiest minute, and at least [`MIN_LIMIT`].
const HEADROOM: usize = 3;
const MIN_LIMIT: usize = 10;

const SECTIONS: [(CallKind, Kind, &str); 5] = [
    (CallKind::Tool, Kind::Tool, "tools"),
    (CallKind::Prompt, Kind::Prompt, "prompts"),
    (CallKind::Resource, Kind::Resource, "resources"),
    (CallKind::Method, Kind::Method, "methods"),
    (CallKind::Reverse, Kind::Reverse, "server_requests"),
];

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// The domain whose runs to learn from [default: the one observed last]
    #[arg(long, visible_alias = "name", value_name = "NAME")]
    domain: Option<String>,
    /// Only runs that started from then on: a span back from now, such as 2h, or a UTC time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    #[command(flatten)]
    destination: Destination,
}

/// What one domain did under `--observe`.
#[derive(Default, Serialize)]
struct Observed {
    name: String,
    runs: u64,
    /// By the policy's section, then by name.
    requests: BTreeMap<&'static str, BTreeMap<String, Use>>,
    /// What the kernel would have denied, by the process it was done to.
    outside: BTreeMap<String, BTreeSet<String>>,
    /// `None` where no run could have had one.
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox: Option<Needs>,
}

#[derive(Default, Serialize)]
struct Use {
    calls: u64,
    busiest_minute: usize,
    arguments: BTreeSet<String>,
    #[serde(skip)]
    recent: VecDeque<SystemTime>,
}

pub(super) fn run(arguments: &Arguments, state: &StateDir) -> anyhow::Result<ExitCode> {
    arguments.destination.check()?;
    let mut domains = BTreeMap::<String, Observed>::new();
    let mut observers = HashSet::new();
    let mut last = None;
    let mut reader = Reader::open(state)?;
    for entry in &mut reader {
        let Record {
            time,
            writer,
            domain,
            event,
            ..
        } = entry?.record;
        if matches!(event, Event::Start { observe: true, .. }) && Some(time) >= arguments.since {
            observers.insert(writer);
            let observed = domains.entry(domain.clone()).or_default();
            observed.name.clone_from(&domain);
            observed.runs += 1;
            if let Event::Start {
                launches: true,
                sandbox,
                tier,
                ..
            } = event
            {
                let needs = observed.sandbox.get_or_insert_default();
                needs.note_start(sandbox.map(|boxed| *boxed), &tier);
            }
            last = Some(domain);
        } else if observers.contains(&writer)
            && let Some(observed) = domains.get_mut(&domain)
        {
            match event {
                Event::Call(call) => observed.note_call(call, time),
                Event::Kernel { denial, .. } => observed.note_denial(denial),
                Event::Connection {
                    destination,
                    private,
                    decision: Decision::Observe,
                    address,
                    ..
                } => {
                    let private = address.filter(|_| private).map(|it| it.to_string());
                    (observed.sandbox.get_or_insert_default())
                        .note_connection(destination, private);
                }
                _ => {}
            }
        }
    }
    if reader.unreadable() > 0 {
        log::warn!("some lines of the log are damaged and were left out; see `guard log verify`");
    }
    let name = arguments.domain.as_ref().or(last.as_ref());
    let observed = name.and_then(|name| domains.get(name)).with_context(|| {
        format!(
            "the log holds no such run (observed: {:?}); start one with `guard run --observe`",
            domains.keys().collect::<Vec<_>>()
        )
    })?;
    arguments
        .destination
        .deliver(&observed.draft()?, observed)?;
    Ok(ExitCode::SUCCESS)
}

impl Observed {
    fn note_call(&mut self, call: Call, time: SystemTime) {
        let section = SECTIONS.iter().find(|(kind, ..)| *kind == call.kind);
        let (Some((.., section)), Decision::Allow | Decision::Observe) = (section, call.decision)
        else {
            return;
        };
        let name = match call.kind {
            CallKind::Resource => with_any_id(&call.name),
            _ => call.name,
        };
        let used = self
            .requests
            .entry(section)
            .or_default()
            .entry(name)
            .or_default();
        used.arguments.extend(call.arguments.names);
        if !call.continued {
            used.calls += 1;
            let is_old = |earlier: &mut SystemTime| {
                time.duration_since(*earlier).is_ok_and(|age| age > WINDOW)
            };
            while used.recent.pop_front_if(is_old).is_some() {}
            used.recent.push_back(time);
            used.busiest_minute = used.busiest_minute.max(used.recent.len());
        }
    }

    fn note_denial(&mut self, denial: KernelDenial) {
        if let Some(needs) = &mut self.sandbox {
            needs.note_denial(&denial);
        }
        if let Some(target) = denial.target.filter(|_| !denial.passive) {
            self.outside
                .entry(target.to_string())
                .or_default()
                .insert(denial.operation);
        }
    }

    /// The preset for the server, if one lists every tool that was used.
    fn preset(&self) -> anyhow::Result<Option<Policy>> {
        let tools = || {
            self.requests
                .get("tools")
                .into_iter()
                .flat_map(BTreeMap::keys)
        };
        let mut presets = risk::full_presets()?.into_iter().map(|(_, preset)| preset);
        Ok(presets.find(|preset| tools().all(|tool| preset.tools.named(tool).is_some())))
    }

    fn draft(&self) -> anyhow::Result<Draft> {
        let preset = self.preset()?;
        let mut draft = Draft::default();
        draft.comment(
            0,
            &format!(
                "What {} did under --observe. Runs: {}.",
                self.name, self.runs
            ),
        );
        draft.comment(
            0,
            &format!("Each limit is {HEADROOM} times the busiest minute that was seen, and at least {MIN_LIMIT}."),
        );
        draft.comment(
            0,
            "The log keeps few values, so arguments are checked by name, and PIDs are marked by name.",
        );
        draft.line(0, "version: \"1\"\ndefault: deny");
        if let Some(needs) = &self.sandbox {
            needs.draft(&mut draft)?;
        }
        for (_, kind, section) in SECTIONS {
            let Some(uses) = self.requests.get(section) else {
                continue;
            };
            // What MCP itself needs passes with no entry, and an entry would cap it.
            let work = uses.iter().filter(|(name, _)| !is_housekeeping(kind, name));
            let entries = work.map(|(name, used)| {
                (
                    name.as_str(),
                    format!("Calls: {}.", used.calls),
                    used.settings(kind, name, preset.as_ref()),
                )
            });
            draft.section(section, entries);
        }
        if !self.outside.is_empty() {
            draft.line(0, "");
            draft.comment(
                0,
                "The backend also touched these outside processes. PIDs get reused, so name",
            );
            draft.comment(
                0,
                "each under `targets` by its unit, cgroup or executable, or use `guard allow`.",
            );
            for (process, operations) in &self.outside {
                let operations: Vec<_> = operations.iter().map(String::as_str).collect();
                draft.comment(0, &format!("  {process}: {}", operations.join(", ")));
            }
        }
        Ok(draft)
    }
}

impl Use {
    fn settings(&self, kind: Kind, name: &str, preset: Option<&Policy>) -> Vec<String> {
        let limit = (self.busiest_minute * HEADROOM).max(MIN_LIMIT);
        let mut settings = vec![format!("rate_limit: {limit}/minute")];
        if kind != Kind::Tool {
            return settings;
        }
        let marks = self.marks(name, preset);
        let arguments: Vec<_> = (marks.iter())
            .map(|(key, mark)| format!("{key}: {{{mark}}}"))
            .collect();
        settings.push(format!("arguments: {{{}}}", arguments.join(", ")));
        if (self.arguments.iter()).all(|name| argument_key(name).is_some()) {
            settings.push("other_arguments: deny".to_owned());
        }
        let known = preset.and_then(|preset| preset.tools.named(name));
        if known.is_some_and(|entry| entry.effect == Some(Effect::Attach))
            && marks.values().any(|mark| mark.starts_with("pid"))
        {
            settings.push("effect: attach".to_owned());
        }
        settings
    }

    /// Each argument's key with its marks: the preset's, or else those that `guard scan` would guess.
    fn marks(&self, tool: &str, preset: Option<&Policy>) -> BTreeMap<String, String> {
        let mut marks: BTreeMap<_, _> = (self.arguments.iter())
            .filter_map(|name| Some((argument_key(name)?, String::new())))
            .collect();
        let properties: Map<_, _> = (self.arguments.iter())
            .map(|name| (name.clone(), json!({})))
            .collect();
        let definition = json!({"name": tool, "inputSchema": {"properties": properties}});
        // A preset that marks no PID is for a server whose PIDs are another machine's.
        let is_local = preset
            .is_none_or(|preset| preset.tools.iter().any(|(_, entry)| !entry.pids.is_empty()));
        if let Some(guess) = Tool::new(&definition)
            .map(|tool| tool.rate(None))
            .filter(|_| is_local)
        {
            let mark = format!("pid: {}", guess.pid_right());
            marks.extend(
                (guess.pids.iter()).filter_map(|name| Some((argument_key(name)?, mark.clone()))),
            );
        }
        if let Some(entry) = preset.and_then(|preset| preset.tools.named(tool)) {
            let pids = entry.pids.iter().map(|(path, rights)| {
                let rights: Vec<_> = rights.names().collect();
                (path, format!("pid: [{}]", rights.join(", ")))
            });
            let commands =
                (entry.typed()).map(|(path, of)| (path, format!("{}_commands: any", of.key())));
            for (path, mark) in pids.chain(commands) {
                if path
                    .argument()
                    .is_some_and(|name| self.arguments.contains(name))
                {
                    marks.insert(path.written().to_owned(), mark);
                }
            }
        }
        marks
    }
}

/// `uri` with each UUID in its path as [`ANY_ID`].
fn with_any_id(uri: &str) -> String {
    let is_uuid = |segment: &str| {
        segment.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && segment.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
    };
    let segments = uri
        .split('/')
        .map(|segment| if is_uuid(segment) { ANY_ID } else { segment });
    segments.collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use super::*;
    use guard_os::process::Process;

    #[test]
    fn the_limit_is_the_busiest_minute_and_not_the_total() {
        let mut observed = Observed::default();
        for second in [0, 50, 100, 105, 110, 500] {
            let call = serde_json::json!({
                "kind": "tool", "name": "step", "grant": "g", "session": "s", "decision": "observe",
                "arguments": {"names": [], "digest": ""},
            });
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            observed.note_call(serde_json::from_value(call).unwrap(), time);
        }
        let used = &observed.requests["tools"]["step"];
        assert_eq!((used.calls, used.busiest_minute), (6, 4));
    }

    #[test]
    fn a_touched_process_is_named_and_a_glance_is_not() {
        let process = |name: &str, pid| Process {
            pid,
            name: name.into(),
            uid: 0,
        };
        let mut observed = Observed::default();
        for (target, passive) in [(process("web", 7), false), (process("init", 1), true)] {
            observed.note_denial(KernelDenial {
                actor: process("gdb", 9),
                operation: "ptrace".into(),
                target: Some(target),
                detail: None,
                count: 1,
                passive,
                enforced: false,
                time_us: 0,
            });
        }
        assert_eq!(observed.outside.keys().collect::<Vec<_>>(), ["web (PID 7)"]);
    }
}
