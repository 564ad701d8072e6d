//! The session against a driver that the test steers by hand, with a clock that the test sets.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Every delivery on any stream, in order, with the stream's number.
type Deliveries = Rc<RefCell<Vec<(u64, Value)>>>;

#[derive(Clone)]
struct Pipe(u64, Rc<Cell<bool>>, Deliveries);

impl Stream for Pipe {
    fn send(&self, delivery: Delivery) {
        assert!(self.is_open(), "stream {} got more after its end", self.0);
        let message = serde_json::from_slice(&delivery.data).unwrap();
        self.2.borrow_mut().push((self.0, message));
    }
    fn close(&self) {
        self.1.set(false);
    }
    fn is_open(&self) -> bool {
        self.1.get()
    }
    fn has_room(&self) -> bool {
        let deliveries = self.2.borrow();
        let own = deliveries.iter().filter(|(stream, _)| *stream == self.0);
        own.filter(|(_, it)| it["method"] == "large").count() == 0
    }
    fn is(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

struct Fake;

/// A client's message is known by its number, which is also that of its stream.
impl Driver for Fake {
    type Stream = Pipe;
    type Headers = ();
    type Permit = u64;
    type Admission = u64;

    fn judges(&self, _: Peer, notification: &Message) -> bool {
        notification.method_name() == "judged"
    }
    fn strictest_result_rules(&self) -> ResultRules {
        ResultRules::default()
    }

    fn lists_tool(&self, name: &str) -> bool {
        name != "hidden"
    }
    fn elicits(&self) -> bool {
        false
    }
    fn keeps_sessions(&self) -> bool {
        true
    }
}

struct World {
    session: Session<Fake>,
    grant: Arc<Grant<u64>>,
    now: Instant,
    /// Only what the session asked for, so a forgotten timer shows.
    alarm: Option<Instant>,
    deliveries: Deliveries,
    streams: Vec<Pipe>,
    at_gate: Vec<Candidate<Fake>>,
    inspections: Vec<Inspection<Fake>>,
    /// Whether answers wait for [`Self::release`].
    settles_slowly: bool,
    answers: Vec<Answer<Fake>>,
    /// With the id that the server saw, for a request.
    forwarded: Vec<(u64, Option<Id>)>,
    told: Vec<Value>,
    admitted: HashSet<u64>,
    settled: BTreeMap<u64, Outcome>,
    over: HashSet<Ticket>,
    has_ended: bool,
}

fn packet(text: &str, from: Peer) -> Result<Packet, Malformed> {
    Packet::parse(Bytes::copy_from_slice(text.as_bytes()), from)
}

impl World {
    fn new(tenancy: Tenancy) -> Self {
        let deliveries = Deliveries::default();
        let side = Pipe(0, Rc::new(Cell::new(true)), deliveries.clone());
        let settings = Settings {
            label: "test".into(),
            tenancy,
            is_streamable: false,
            max_pending: 8,
            max_waiting_bytes: 1 << 20,
        };
        let grant = Arc::new(Grant::new("grant", true));
        Self {
            session: Session::new(Fake, settings, grant.clone(), Some(side.clone())),
            grant,
            #[expect(clippy::disallowed_methods, reason = "an Instant has no other origin")]
            now: Instant::now(),
            alarm: None,
            deliveries,
            streams: vec![side],
            at_gate: Vec::new(),
            inspections: Vec::new(),
            settles_slowly: false,
            answers: Vec::new(),
            forwarded: Vec::new(),
            told: Vec::new(),
            admitted: HashSet::new(),
            settled: BTreeMap::new(),
            over: HashSet::new(),
            has_ended: false,
        }
    }

    fn run(&mut self) {
        while let Some(action) = self.session.poll_action(self.now) {
            match action {
                Action::Admit(candidate) => self.at_gate.push(candidate),
                Action::Inspect(inspection) => self.inspections.push(inspection),
                Action::Forward(Forward { permit, request }) => {
                    assert!(!self.session.is_closing());
                    self.forwarded.push((permit, request.map(|(_, id)| id)));
                }
                Action::Tell(message) => self.told.push(serde_json::from_slice(&message).unwrap()),
                Action::Settle(call, outcome, answer) => {
                    assert_eq!(self.settled.insert(call, outcome), None);
                    match answer {
                        Some(answer) if self.settles_slowly => self.answers.push(answer),
                        Some(answer) => self.session.settled(answer, None),
                        None => {}
                    }
                }
                Action::Over(ticket) => drop(self.over.insert(ticket)),
                Action::WakeAt(due) => self.alarm = Some(due.min(self.alarm.unwrap_or(due))),
                Action::Ended => assert!(!std::mem::replace(&mut self.has_ended, true)),
                Action::WakeGrantAt(_) | Action::Log(_) | Action::Subscribed(_) => {}
                Action::Elicited(choice) => panic!("nothing asked for {choice:?}"),
            }
        }
    }

    /// Sends on a stream of its own, and returns the message's number.
    fn client(&mut self, mut message: Value) -> u64 {
        let number = self.streams.len() as u64;
        let stream = Pipe(number, Rc::new(Cell::new(true)), self.deliveries.clone());
        self.streams.push(stream.clone());
        message["jsonrpc"] = "2.0".into();
        let packet = packet(&message.to_string(), Peer::Client);
        (self.session).client_sent(packet, ReplyTo::dedicated(stream), (), self.now);
        self.run();
        number
    }

    fn call(&mut self, id: impl Into<Value>) -> u64 {
        self.client(json!({"id": id.into(), "method": "tools/call", "params": {"name": "t"}}))
    }

    fn cancel(&mut self, id: u64) {
        self.client(json!({"method": "notifications/cancelled", "params": {"requestId": id}}));
    }

    fn server_line(&mut self, text: &str) {
        let raw = Bytes::copy_from_slice(text.as_bytes());
        (self.session).server_sent(packet(text, Peer::Server), &raw, None);
        self.run();
    }

    fn server(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.server_line(&message.to_string());
    }

    fn gate(&self) -> Vec<u64> {
        self.at_gate.iter().map(|it| it.stream.0).collect()
    }

    fn leave_gate(&mut self, number: u64) -> Candidate<Fake> {
        let place = self.at_gate.iter().position(|it| it.stream.0 == number);
        self.at_gate.remove(place.unwrap())
    }

    fn admit(&mut self, number: u64, deadline: Option<Duration>) {
        let candidate = self.leave_gate(number);
        let admission = candidate.message.request_id().map(|_| number);
        self.admitted.extend(admission);
        let admitted = Admitted {
            permit: number,
            admission,
            deadline,
            result_rules: ResultRules::default(),
        };
        self.session.admitted(candidate.ticket, admitted, self.now);
        self.run();
    }

    fn refuse(&mut self, number: u64) {
        let ticket = self.leave_gate(number).ticket;
        self.session.refused(ticket, &Refusal::Crowded("no".into()));
        self.run();
    }

    fn ask_person(&mut self, number: u64) -> Ticket {
        let candidate = self
            .at_gate
            .iter()
            .find(|it| it.stream.0 == number)
            .unwrap();
        let (ticket, is_request) = (candidate.ticket, candidate.reply_to.is_none());
        self.session.waits_for_person(ticket, is_request);
        self.run();
        ticket
    }

    fn forward_call(&mut self, id: impl Into<Value>, deadline: Option<Duration>) -> u64 {
        let number = self.call(id);
        self.admit(number, deadline);
        number
    }

    fn inspect(&mut self, place: usize, verdict: Result<(), Refusal>) {
        let inspection = self.inspections.remove(place);
        self.session.inspected(inspection, verdict, self.now);
        self.run();
    }

    fn release(&mut self, place: usize) {
        self.session.settled(self.answers.remove(place), None);
        self.run();
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        if self.alarm.take_if(|due| *due <= self.now).is_some() {
            self.session.expire(self.now);
            self.run();
        }
    }

    fn close(&mut self) {
        self.session.close("Closed.");
        self.run();
    }

    fn order(&self) -> Vec<u64> {
        self.forwarded.iter().map(|(number, _)| *number).collect()
    }

    /// The responses on the stream of a client's message.
    fn answers_to(&self, number: u64) -> Vec<Value> {
        let deliveries = self.deliveries.borrow();
        let answers = deliveries
            .iter()
            .filter(|(stream, message)| *stream == number && message.get("method").is_none());
        answers.map(|(_, message)| message.clone()).collect()
    }

    fn error_of(&self, number: u64) -> String {
        let [answer] = &self.answers_to(number)[..] else {
            panic!("not one answer: {:?}", self.answers_to(number));
        };
        answer["error"]["message"].as_str().unwrap().to_owned()
    }
}

#[test]
fn a_call_waits_for_the_one_before_it_however_long_the_gate_takes() {
    let mut world = World::new(Tenancy::Private);
    let [write, resume] = [1, 2].map(|id| world.call(id));
    world.wait(3600 * SECOND);
    assert_eq!(world.gate(), [write]);
    world.admit(write, None);
    world.admit(resume, None);
    assert_eq!(world.order(), [write, resume]);
}

#[test]
fn a_call_that_waits_for_a_person_is_passed_and_can_be_cancelled() {
    let mut world = World::new(Tenancy::Private);
    let [approved, cancelled, plain] = [1, 2, 3].map(|id| world.call(id));
    world.ask_person(approved);
    let ticket = world.ask_person(cancelled);
    world.admit(plain, None);
    assert!(world.session.is_awaited(ticket));
    world.cancel(2);
    assert!(world.over.contains(&ticket) && world.told.is_empty());
    // The verdict may be on its way already.
    world.admit(cancelled, None);
    world.admit(approved, None);
    assert_eq!(world.order(), [plain, approved]);
    assert_eq!(world.settled, [(cancelled, Outcome::Unsent)].into());
}

#[test]
fn a_cancellation_passes_a_call_that_is_stuck_at_the_gate() {
    let mut world = World::new(Tenancy::Private);
    world.forward_call(1, None);
    let [stuck, queued] = [2, 3].map(|id| world.call(id));
    world.cancel(1);
    world.cancel(3);
    assert_eq!(world.told.len(), 1);
    assert_eq!(world.told[0]["params"]["requestId"], 1);
    world.admit(stuck, None);
    assert!(world.gate().is_empty() && !world.order().contains(&queued));
}

#[test]
fn a_deadline_counts_from_forwarding_and_keeps_the_id_until_the_late_answer() {
    let mut world = World::new(Tenancy::Private);
    let slow = world.call(1);
    world.wait(60 * SECOND);
    world.admit(slow, Some(10 * SECOND));
    let quick = world.forward_call(2, Some(SECOND));
    world.wait(SECOND);
    assert!(world.error_of(quick).contains("deadline of 1s"));
    world.wait(9 * SECOND - Duration::from_nanos(1));
    assert!(world.answers_to(slow).is_empty());
    world.wait(Duration::from_nanos(1));
    assert!(world.error_of(slow).contains("deadline of 10s"));
    assert_eq!((world.settled[&slow], world.told.len()), (Outcome::Lost, 2));

    let early = world.call(1);
    assert!(world.error_of(early).contains("may still be answered"));
    world.server(json!({"id": 1, "result": {}}));
    let again = world.call(1);
    assert_eq!(world.gate(), [again]);
}

#[test]
fn a_cancelled_call_counts_as_running_until_its_answer_or_for_thirty_seconds() {
    let mut world = World::new(Tenancy::Private);
    let [answered, silent] = [1, 2].map(|id| world.forward_call(id, None));
    world.cancel(1);
    world.cancel(2);
    world.wait(29 * SECOND);
    assert!(world.settled.is_empty());
    world.server(json!({"id": 1, "error": {"code": 1, "message": "m"}}));
    assert_eq!(world.settled, [(answered, Outcome::Cancelled)].into());
    world.wait(SECOND);
    assert_eq!(world.settled[&silent], Outcome::Cancelled);
    assert!(world.deliveries.borrow().is_empty());
}

#[test]
fn an_error_earns_no_refund_where_it_could_be_another_requests() {
    let error = |id: Value| json!({"id": id, "error": {"code": 1, "message": "m"}});
    let mut world = World::new(Tenancy::Private);
    for id in 0..=1024 {
        world.forward_call(id, Some(SECOND));
        world.wait(SECOND);
    }
    let ids = [
        json!(0),
        json!(1_u64 << 53),
        json!(5000),
        json!(7000),
        json!("7000"),
    ];
    let [forgotten, inexact, plain, _, twin] = ids.clone().map(|id| world.forward_call(id, None));
    ids.into_iter().rev().for_each(|id| world.server(error(id)));
    assert_eq!(world.settled[&plain], Outcome::RpcError);
    for call in [forgotten, inexact, twin] {
        assert_eq!(world.settled[&call], Outcome::Lost);
    }
}

#[test]
fn an_id_in_any_spelling_that_clients_take_is_delivered_filtered_under_the_clients_own() {
    for spelling in ["7.0", "7e0", "0.7E+1", r#""7""#] {
        let mut world = World::new(Tenancy::Private);
        let list = world.client(json!({"id": 7, "method": "tools/list"}));
        world.admit(list, None);
        let tools = json!({"tools": [{"name": "hidden"}, {"name": "t"}]});
        world.server_line(&format!(
            r#"{{"jsonrpc":"2.0","id":{spelling},"result":{tools}}}"#
        ));
        assert_eq!(world.inspections[0].tools.len(), 2);
        world.inspect(0, Ok(()));
        let shown = json!({"jsonrpc": "2.0", "id": 7, "result": {"tools": [{"name": "t"}]}});
        assert_eq!(world.answers_to(list), [shown], "{spelling}");
    }
}

#[test]
fn what_is_meant_as_an_answer_and_cannot_be_read_fails_its_call() {
    let answer = |id| json!({"result": {}, "jsonrpc": "2.0", "id": id});
    for text in [
        "{\"id\":1,\"result\":{}}\n{\"id\":2,\"error\":{\"code\":1}}".to_owned(),
        "{\"jsonrpc\":\"2.0\",\"id\":1}\n{\"jsonrpc\":\"1.0\",\"id\":2.0,\"result\":1}".to_owned(),
        r#"[{"id":1,"result":{}},{"id":2,"result":{}}]"#.to_owned(),
        format!("{:#}\n{:#}", answer(1), answer(2)),
        format!("{}{}", answer(1), answer(2)),
        format!("[{},{}", answer(1), answer(2)),
        format!("(gdb) {}\n\u{feff}{}", answer(1), answer(2)),
    ] {
        let mut world = World::new(Tenancy::Private);
        let calls = [1, 2, 3].map(|id| world.forward_call(id, None));
        world.server_line(r#"{"id":3,"error":"a log line"}"#);
        world.server_line(r#"called with {"id":3,"result":0} and {"id":3,"result":0}"#);
        world.server_line(&format!("[DEBUG] sending {}", answer(3)));
        text.lines().for_each(|line| world.server_line(line));
        for call in &calls[..2] {
            assert!(
                world.error_of(*call).contains("was not delivered"),
                "{text}"
            );
        }
        assert!(world.answers_to(calls[2]).is_empty(), "{text}");
    }
}

#[test]
fn a_task_keeps_its_admission_until_it_ends_or_its_lifetime_passes() {
    let mut world = World::new(Tenancy::Private);
    let [done, overdue] = [1, 2].map(|id| world.forward_call(id, None));
    for (id, name) in [(1, "a"), (2, "b")] {
        let task = json!({"taskId": name, "status": "working", "ttl": 5000});
        world.server(json!({"id": id, "result": {"task": task}}));
    }
    assert!(world.settled.is_empty());
    let state = json!({"taskId": "a", "status": "failed"});
    world.server(json!({"method": "notifications/tasks/status", "params": state}));
    assert_eq!(world.settled, [(done, Outcome::ToolError)].into());
    let due = world.now + 5 * SECOND;
    assert_eq!(world.grant.expire(due - SECOND), (vec![], Some(due)));
    assert_eq!(world.grant.expire(due), (vec![overdue], None));
}

#[test]
fn a_full_stream_is_reported_whatever_follows_it_in_a_batch() {
    let mut world = World::new(Tenancy::Private);
    let stray = json!({"jsonrpc": "2.0", "id": 999, "result": {}});
    world.server_line(&json!([stray]).to_string());
    assert!(world.session.congested().is_none());
    world.server_line(&json!([{"jsonrpc": "2.0", "method": "large"}, stray]).to_string());
    assert!(world.session.congested().is_some_and(|it| it.0 == 0));
}

#[test]
fn results_that_wait_for_a_person_count_against_the_grants_budget() {
    let mut world = World::new(Tenancy::Private);
    let calls = [1, 2].map(|id| world.forward_call(id, None));
    for id in [1, 2] {
        let result = json!({"inputRequests": {}, "text": "x".repeat(600 << 10)});
        world.server(json!({"id": id, "result": result}));
        (world.session).waits_for_person(world.inspections[0].ticket, false);
        world.run();
    }
    assert_eq!(world.inspections.len(), 1);
    assert!(world.error_of(calls[1]).contains("would exceed"));
}

#[test]
fn a_notification_at_the_gate_counts_as_pending() {
    let mut world = World::new(Tenancy::Private);
    let notification = world.client(json!({"method": "judged"}));
    assert_eq!(world.session.pending(), 1);
    world.admit(notification, None);
    assert_eq!(world.session.pending(), 0);
}

#[derive(Clone, Debug)]
enum Step {
    Call(u64),
    Notify(bool),
    Cancel(u64),
    Admit(Index, Option<u64>),
    Refuse(Index),
    AskPerson(Index),
    Answer(Index, bool),
    ServerSends(&'static str),
    Inspect(Index, bool),
    InspectionWaits(Index),
    Release(Index),
    Wait(u64),
    Close,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let (id, index) = (|| 0..12_u64, any::<Index>);
    let kinds = prop::sample::select(vec!["request", "judged", "event"]);
    let step = prop_oneof![
        30 => id().prop_map(Step::Call),
        5 => any::<bool>().prop_map(Step::Notify),
        8 => id().prop_map(Step::Cancel),
        40 => (index(), prop::option::of(1..20_u64)).prop_map(|(i, time)| Step::Admit(i, time)),
        5 => index().prop_map(Step::Refuse),
        8 => index().prop_map(Step::AskPerson),
        20 => (index(), any::<bool>()).prop_map(|(i, asks)| Step::Answer(i, asks)),
        8 => kinds.prop_map(Step::ServerSends),
        12 => (index(), any::<bool>()).prop_map(|(i, allowed)| Step::Inspect(i, allowed)),
        4 => index().prop_map(Step::InspectionWaits),
        20 => index().prop_map(Step::Release),
        8 => (0..20_u64).prop_map(Step::Wait),
        1 => Just(Step::Close),
    ];
    prop::collection::vec(step, 0..120)
}

/// Plays `steps`, and checks the contract on [`Session`].
fn play(tenancy: Tenancy, steps: Vec<Step>) {
    let mut world = World::new(tenancy);
    world.settles_slowly = true;
    // The client's id of each call, and the time by which a forwarded one must be over.
    let (mut ids, mut due) = (BTreeMap::new(), BTreeMap::new());
    let (mut cancelled, mut passed, mut passed_inspections) =
        (HashSet::new(), HashSet::new(), HashSet::new());
    let (mut answered, mut said) = (HashSet::new(), 0_u64);
    let pick = |index: Index, length: usize| (length > 0).then(|| index.index(length));
    for step in steps {
        let (gate, sent_before) = (world.gate(), world.forwarded.len());
        let at_gate = |index| pick(index, gate.len()).map(|place| gate[place]);
        said += 1;
        match step {
            Step::Call(id) => drop(ids.insert(world.call(id), id)),
            Step::Notify(true) => drop(world.client(json!({"method": "judged"}))),
            Step::Notify(false) => drop(world.client(json!({"method": "notifications/x"}))),
            Step::Cancel(id) => {
                let is_open = |world: &World, n: u64| world.streams[n as usize].is_open();
                let open: Vec<_> = ids.keys().filter(|n| is_open(&world, **n)).collect();
                world.cancel(id);
                for &number in open.into_iter().filter(|n| !is_open(&world, **n)) {
                    assert_eq!(ids[&number], id);
                    cancelled.insert(number);
                }
            }
            Step::Admit(index, seconds) => {
                if let Some(number) = at_gate(index) {
                    let deadline = seconds.map(Duration::from_secs);
                    due.extend(deadline.map(|time| (number, world.now + time)));
                    world.admit(number, deadline);
                }
            }
            Step::Refuse(index) => at_gate(index).into_iter().for_each(|n| world.refuse(n)),
            Step::AskPerson(index) => {
                if let Some(number) = at_gate(index).filter(|number| passed.insert(*number)) {
                    world.ask_person(number);
                }
            }
            Step::Answer(index, asks) => {
                let sent = pick(index, sent_before).map(|place| world.forwarded[place].clone());
                if let Some((number, Some(id))) = sent.filter(|(n, _)| answered.insert(*n)) {
                    let id: Value = id.to_string().parse().unwrap();
                    let mut result = json!({"to": number, "said": said});
                    result["inputRequests"] = asks.then(|| json!({})).into();
                    world.server(json!({"id": id, "result": result}));
                }
            }
            Step::ServerSends("request") => {
                world.server(json!({"id": said, "method": "ping", "params": {"said": said}}));
            }
            Step::ServerSends(method) => {
                world.server(json!({"method": method, "params": {"said": said}}));
            }
            Step::Inspect(index, allowed) => {
                let verdict = allowed.then_some(()).ok_or(Refusal::Crowded("no".into()));
                if let Some(place) = pick(index, world.inspections.len()) {
                    world.inspect(place, verdict);
                }
            }
            Step::InspectionWaits(index) => {
                if let Some(place) = pick(index, world.inspections.len()) {
                    let Inspection {
                        ticket, message, ..
                    } = &world.inspections[place];
                    passed_inspections.extend(said_in(&message.value(Field::Result).unwrap()));
                    passed_inspections.extend(said_in(&message.value(Field::Params).unwrap()));
                    world.session.waits_for_person(*ticket, false);
                    world.run();
                }
            }
            Step::Release(index) => {
                (pick(index, world.answers.len()).into_iter()).for_each(|it| world.release(it));
            }
            Step::Wait(seconds) => world.wait(Duration::from_secs(seconds)),
            Step::Close => world.close(),
        }
        let undecided = world.gate().into_iter().filter(|n| !passed.contains(n));
        assert!(undecided.count() <= 1);
        assert!(
            world.order()[sent_before..]
                .iter()
                .all(|n| !cancelled.contains(n))
        );
        let overdue = due.iter().filter(|(_, due)| **due <= world.now);
        for (number, _) in overdue.filter(|(number, _)| ids.contains_key(number)) {
            let is_over = cancelled.contains(number) || answered.contains(number);
            assert!(
                is_over || world.settled.contains_key(number),
                "{number} is overdue"
            );
        }
    }

    world.close();
    while !world.has_ended || !world.at_gate.is_empty() {
        match (world.gate().first(), world.inspections.is_empty()) {
            (Some(number), _) => world.admit(*number, None),
            (None, false) => world.inspect(0, Ok(())),
            (None, true) => world.release(0),
        }
    }
    let in_turn: Vec<_> = (world.order().into_iter().filter(|n| !passed.contains(n))).collect();
    assert!(in_turn.is_sorted(), "{in_turn:?}");
    assert_eq!(world.admitted, world.settled.keys().copied().collect());
    for (number, outcome) in &world.settled {
        assert_eq!(*outcome == Outcome::Unsent, !world.order().contains(number));
    }
    for (number, id) in &ids {
        let answers = world.answers_to(*number);
        assert_eq!(
            answers.len(),
            usize::from(!cancelled.contains(number)),
            "{number}"
        );
        for answer in answers {
            assert_eq!(answer["id"], *id);
            assert!(answer.get("result").is_none_or(|it| it["to"] == *number));
        }
    }
    assert!(world.streams.iter().all(|stream| !stream.is_open()));
    let deliveries = world.deliveries.borrow();
    let heard = deliveries
        .iter()
        .filter_map(|(_, it)| said_in(&it["result"]).or(said_in(&it["params"])));
    let in_turn: Vec<_> = heard.filter(|n| !passed_inspections.contains(n)).collect();
    assert!(in_turn.is_sorted(), "{in_turn:?}");
}

fn said_in(member: &Value) -> Option<u64> {
    member["said"].as_u64()
}

proptest! {
    #![proptest_config(guard_types::testing::seeded(1000))]

    #[test]
    fn a_private_session_keeps_its_contract(steps in steps()) {
        play(Tenancy::Private, steps);
    }

    #[test]
    fn a_shared_session_keeps_its_contract(steps in steps()) {
        play(Tenancy::Shared, steps);
    }
}
