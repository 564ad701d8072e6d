//! What a proxy asks: whether a message may pass, and what became of a call.

use std::sync::Arc;
use std::time::Duration;

use guard_audit::Event;
use guard_policy::Policy;
use guard_policy::engine::{self, Kind, Request};
use guard_protocol::Refusal;
use guard_protocol::elicitation::Choice;
use guard_protocol::{Field, Message, Method, Peer, Role};
use guard_types::outcome::Outcome;
use guard_types::results::ResultRules;
use serde_json::Value;
use tokio::sync::watch;

use crate::admission::Admission;
use crate::judge::{Caller, Judge};
use crate::permit::Permit;
use crate::services::Services;
use crate::waiting::Waiting;

/// The only way from a client to the server.
///
/// [`Self::admit`] turns a parsed message into the [`Permit`] that a link needs, or into a refusal.
/// It reads from the message itself what the policy is asked about. By the time that it returns a
/// permit for a request, the request has passed the rules, has its approval, is charged, and is in
/// the log. With `--observe` a refusal is logged and the request is admitted, unless it cannot be
/// logged.
///
/// A method that takes `waiting` tells it when the decision starts to wait for a person.
/// Dropping the future from then on withdraws the message.
pub struct Gate {
    judge: Arc<Judge>,
    services: Services,
}

pub struct Admitted {
    pub permit: Permit,
    /// For a request. Pass it to [`Gate::finish`] when the call has ended.
    pub admission: Option<Box<Admission>>,
    /// How long the policy gives the server to answer.
    pub deadline: Option<Duration>,
    pub result_rules: ResultRules,
}

impl Gate {
    pub(crate) fn new(judge: Arc<Judge>, services: Services) -> Self {
        Self { judge, services }
    }

    /// A later round of a call is judged and logged, but not approved or charged again.
    pub async fn admit(
        &self,
        caller: &Caller,
        message: Message,
        is_later_round: bool,
        waiting: &Waiting,
    ) -> Result<Admitted, Refusal> {
        self.judge
            .policies
            .load_if_new(caller.policy.as_ref())
            .await;
        let (mut admission, mut deadline) = (None, None);
        let mut result_rules = ResultRules::default();
        if message.request_id().is_some() {
            if message.method() == Method::Listen {
                let uris = message.texts(Field::ResourceSubscriptions);
                for uri in uris.unwrap_or_default() {
                    let check = self.check(caller, Kind::Resource, &uri, &Value::Null, waiting);
                    Box::pin(check).await?;
                }
            }
            let (subject, params);
            let (kind, arguments) = match message.method() {
                Method::CallTool => (Kind::Tool, message.arguments()),
                Method::GetPrompt => (Kind::Prompt, message.arguments()),
                Method::ReadResource | Method::Subscribe => (Kind::Resource, &Value::Null),
                _ => {
                    params = params_of(&message)?;
                    (Kind::Method, &params)
                }
            };
            subject = match kind {
                Kind::Method => message.method_name(),
                _ => message.subject().unwrap_or_default(),
            };
            let request = Request {
                kind,
                name: &subject,
                arguments,
            };
            let judged = self.judge.judge(caller, request, is_later_round, waiting);
            admission = Some(judged.await.map_err(|no| on_the_wire(no, &subject))?);
            if let Some(policy) = self.policy(caller).filter(|_| !self.observes()) {
                result_rules = engine::result_rules(&policy, &request);
                if let Some(admission) = admission.as_mut().filter(|_| kind == Kind::Tool) {
                    deadline = policy.deadline(&subject);
                    admission.lacks = self.lacking(&policy, &subject);
                }
            }
        } else if self.judges(caller, Peer::Client, &message) {
            Box::pin(self.check_message(caller, Kind::Method, &message, waiting)).await?;
        }
        Ok(Admitted {
            permit: Permit::new(message),
            admission,
            deadline,
            result_rules,
        })
    }

    /// Judges what a server's message asks of the client. The stateless revision carries such
    /// requests inside results and task states.
    pub async fn inspect(
        &self,
        caller: &Caller,
        message: &Message,
        waiting: &Waiting,
    ) -> Result<(), Refusal> {
        if message.request_id().is_some() || self.judges(caller, Peer::Server, message) {
            self.check_message(caller, Kind::Reverse, message, waiting)
                .await?;
        }
        if !message.has(Field::InputRequests) {
            return Ok(());
        }
        let unreadable = |reason: &dyn std::fmt::Display| Refusal::Rule {
            rule: "(unreadable)".into(),
            message: format!("The server's request for input cannot be judged: {reason}."),
            retry_after: None,
        };
        let requests = message.value(Field::InputRequests);
        let requests = requests.map_err(|reason| unreadable(&reason))?;
        let requests = requests.as_object();
        for (_, request) in requests.ok_or_else(|| unreadable(&"it is no object"))? {
            let method = request.get("method").and_then(Value::as_str);
            let method = method.ok_or_else(|| unreadable(&"it has no method"))?;
            self.check(caller, Kind::Reverse, method, &request["params"], waiting)
                .await?;
        }
        Ok(())
    }

    /// Ends a call. The text, if any, tells the agent what was refused meanwhile.
    pub async fn finish(
        &self,
        mut admission: Box<Admission>,
        outcome: Outcome,
        response: Option<&Message>,
    ) -> Option<String> {
        if let Some(response) = response.filter(|_| outcome == Outcome::Ok) {
            self.judge.saw_response(&mut admission, response);
        }
        let response = response.map_or(&[][..], |response| response.bytes());
        admission
            .finish(outcome, response, &self.judge.targets)
            .await
    }

    /// Whether the policy has a say in a message with no id, which a JSON-RPC peer runs all the
    /// same. Servers send events under names of their own, such as `x64dbg/stateChange`. Those,
    /// and what is under `notifications/`, are judged only if an entry applies.
    pub fn judges(&self, caller: &Caller, from: Peer, message: &Message) -> bool {
        if message.method() != Method::Other || *message.role() != Role::Notification {
            return false;
        }
        let name = message.method_name();
        let request = Request {
            kind: match from {
                Peer::Client => Kind::Method,
                Peer::Server => Kind::Reverse,
            },
            name: &name,
            arguments: &Value::Null,
        };
        let has_entry =
            |policy: Arc<Policy>| !engine::grounds(&policy, &request).entries.is_empty();
        (from == Peer::Client && !name.starts_with("notifications/"))
            || self.policy(caller).is_some_and(has_entry)
    }

    pub fn lists_tool(&self, caller: &Caller, name: &str) -> bool {
        self.observes() || self.policy(caller).is_some_and(|it| it.lists_tool(name))
    }

    /// The rules for a result whose request is not known.
    pub fn strictest_result_rules(&self, caller: &Caller) -> ResultRules {
        let policy = self.policy(caller).filter(|_| !self.observes());
        policy.map_or_else(ResultRules::default, |it| it.strictest_result_rules())
    }

    /// Whether the caller's policy may put a question to the person at the client.
    pub fn elicits(&self, caller: &Caller) -> bool {
        self.policy(caller).is_some_and(|it| it.approvals().elicits)
    }

    /// Takes that person's answer. One to a question that is closed, or is another grant's, does
    /// nothing.
    pub fn elicited(&self, caller: &Caller, choice: &Choice) {
        self.judge.approvals.elicited(&caller.grant, choice);
    }

    /// Whether the question whose prompt had this secret still awaits an answer.
    pub fn is_asking(&self, secret: &str) -> bool {
        self.judge.approvals.is_asking(secret)
    }

    /// Compares the tools that a server has listed with their pinned definitions.
    pub async fn saw_tools(&self, caller: &Caller, tools: Vec<(String, Value)>) {
        self.judge
            .saw_tools(self.policy(caller).as_deref(), tools)
            .await;
    }

    /// Changes whenever a policy does.
    pub fn policy_changes(&self) -> watch::Receiver<u64> {
        self.judge.policies.changes()
    }

    /// Logs noise, malformed input and the like. A flood is counted, not stored.
    pub fn record(&self, event: Event) {
        self.services.record(event);
    }

    /// Call it once the backend has ended.
    pub async fn close(&self) {
        self.judge.close().await;
        self.services.close(None).await;
    }

    async fn check_message(
        &self,
        caller: &Caller,
        kind: Kind,
        message: &Message,
        waiting: &Waiting,
    ) -> Result<(), Refusal> {
        let (name, params) = (message.method_name(), params_of(message));
        if let (Err(Refusal::Unreadable(why)), None) = (&params, message.request_id()) {
            self.record(Event::notice(format!("a notification was dropped: {why}")));
        }
        self.check(caller, kind, &name, &params?, waiting).await
    }

    /// Judges something that is over as soon as it is allowed.
    async fn check(
        &self,
        caller: &Caller,
        kind: Kind,
        name: &str,
        arguments: &Value,
        waiting: &Waiting,
    ) -> Result<(), Refusal> {
        let request = Request {
            kind,
            name,
            arguments,
        };
        let judged = self.judge.judge(caller, request, false, waiting).await;
        let admission = judged.map_err(|refusal| on_the_wire(refusal, name))?;
        self.finish(admission, Outcome::Ok, None).await;
        Ok(())
    }

    /// The flags that would open the hosts which `tool` needs, and which the sandbox closes.
    fn lacking(&self, policy: &Policy, tool: &str) -> Vec<String> {
        let supervisor = &self.judge.supervisor;
        let Some(openings) = supervisor.sandbox().and(supervisor.openings.as_ref()) else {
            return Vec::new();
        };
        let closed = policy.connects(tool).filter(|to| !openings.allows(to));
        closed.map(|to| format!("--connect {to}")).collect()
    }

    fn policy(&self, caller: &Caller) -> Option<Arc<Policy>> {
        self.judge.policies.of(caller.policy.as_ref())
    }

    fn observes(&self) -> bool {
        self.judge.supervisor.observe
    }
}

fn params_of(message: &Message) -> Result<Value, Refusal> {
    let params = message.value(Field::Params);
    params.map_err(|reason| Refusal::Unreadable(reason.to_string()))
}

fn on_the_wire(refusal: engine::Refusal, name: &str) -> Refusal {
    match refusal.hidden {
        true => Refusal::Unknown {
            what: "tool",
            name: name.to_owned(),
        },
        false => Refusal::Rule {
            rule: refusal.rule,
            message: refusal.message,
            retry_after: refusal.retry_after,
        },
    }
}
