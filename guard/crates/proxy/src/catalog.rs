//! Asks a server for its tools, resources and prompts, with no policy in between.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};

use super::error::Error;
use super::shared::Server;
use guard_host::{Backend, Streams};
use guard_protocol::{
    FIRST_MODERN_REVISION, Field, Id, LAST_LEGACY_REVISION, Message, Packet, Peer, Role,
    mcp_headers, reply,
};
use guard_transport::headers::{SESSION_ID, accepting};
use guard_transport::pipe::Lines;
use guard_transport::{Failure, Remote, Response};
use guard_types::text::printable;

/// Of one page, and of all pages together.
const MAX_LIST_BYTES: usize = 64 << 20;
const MAX_PAGES: usize = 10_000;

/// The definitions of all that a server lists, as it gave them.
pub struct Offer {
    pub tools: Vec<Value>,
    pub resources: Vec<Value>,
    pub resource_templates: Vec<Value>,
    pub prompts: Vec<Value>,
}

/// Waits as long as the server takes. Only the tools must be listed: a fault in another list is
/// logged as a warning, and leaves that list empty.
pub async fn list_offer(server: &Server) -> Result<Offer, Error> {
    let mut client = Client::connect(server).await?;
    let offer = client.list_offer().await;
    client.close().await;
    Ok(offer?)
}

/// One of MCP's paginated lists.
struct List {
    method: &'static str,
    /// The member of a result that holds a page.
    member: &'static str,
    /// The capability of a server that has it.
    capability: &'static str,
}

const TOOLS: List = List {
    method: "tools/list",
    member: "tools",
    capability: "tools",
};
const RESOURCES: List = List {
    method: "resources/list",
    member: "resources",
    capability: "resources",
};
const TEMPLATES: List = List {
    method: "resources/templates/list",
    member: "resourceTemplates",
    capability: "resources",
};
const PROMPTS: List = List {
    method: "prompts/list",
    member: "prompts",
    capability: "prompts",
};

/// What the start of a session settled.
struct Opening {
    /// What every later request needs.
    params: Value,
    /// `None` where there was no handshake to declare them.
    capabilities: Option<Value>,
}

struct Client {
    wire: Wire,
    requests: i128,
}

enum Wire {
    Stdio(Box<Backend>, ChildStdin, Lines<ChildStdout>),
    Streamable(Arc<Remote>, HeaderMap),
    Sse(Arc<Remote>, Uri, Box<Response>),
}

fn unexpected(what: &str) -> Failure {
    Failure::Unexpected(printable(what).into_owned())
}

/// Tools are read one by one, as the proxy reads them, so that a malformed one spoils no other.
fn items_in(page: &Message, list: &List) -> Option<Vec<Value>> {
    if list.method == TOOLS.method {
        let tools = page.tools().into_iter().map(|(_, definition)| definition);
        return page.has(Field::Tools).then(|| tools.collect());
    }
    let result = page.value(Field::Result).ok()?;
    result[list.member].as_array().cloned()
}

impl Client {
    async fn connect(server: &Server) -> Result<Self, Error> {
        let wire = match server {
            Server::Command(domain) => {
                let mut backend = domain.launch(Streams::Piped).await?;
                let streams = backend.stdin.take().zip(backend.stdout.take());
                let (stdin, stdout) =
                    streams.ok_or_else(|| unexpected("has no standard streams"))?;
                Wire::Stdio(backend.into(), stdin, Lines::new(stdout, MAX_LIST_BYTES))
            }
            Server::Streamable(remote) => {
                Wire::Streamable(remote.clone(), accepting(&Method::POST))
            }
            Server::Sse(remote) => {
                let (stream, endpoint) = remote.open_sse(MAX_LIST_BYTES).await?;
                Wire::Sse(remote.clone(), endpoint, stream.into())
            }
        };
        Ok(Self { wire, requests: 0 })
    }

    async fn list_offer(&mut self) -> Result<Offer, Failure> {
        let opening = self.open().await?;
        let tools = self.list(&TOOLS, &opening).await?;
        Ok(Offer {
            tools: tools
                .ok_or_else(|| unexpected("did not list its tools: it has no tools/list"))?,
            resources: self.list_if_offered(&RESOURCES, &opening).await,
            resource_templates: self.list_if_offered(&TEMPLATES, &opening).await,
            prompts: self.list_if_offered(&PROMPTS, &opening).await,
        })
    }

    async fn list_if_offered(&mut self, list: &List, opening: &Opening) -> Vec<Value> {
        let declared = opening.capabilities.as_ref();
        if declared.is_some_and(|declared| declared[list.capability].is_null()) {
            return Vec::new();
        }
        let listed = self.list(list, opening).await.unwrap_or_else(|failure| {
            log::warn!("{} is left out: {}", list.method, Error::from(failure));
            None
        });
        listed.unwrap_or_default()
    }

    /// Every page of the list. `None` if the server does not know its method.
    async fn list(
        &mut self,
        list: &List,
        opening: &Opening,
    ) -> Result<Option<Vec<Value>>, Failure> {
        let List { method, member, .. } = list;
        let mut params = opening.params.clone();
        let (mut items, mut size) = (Vec::new(), 0);
        for _ in 0..MAX_PAGES {
            let page = self.ask(method, &params).await?;
            if size == 0 && page.number(Field::Code) == Some(reply::METHOD_NOT_FOUND) {
                return Ok(None);
            }
            let Some(listed) = items_in(&page, list) else {
                let error = page
                    .text(Field::ErrorMessage)
                    .unwrap_or("no list in its answer".into());
                return Err(unexpected(&format!(
                    "did not list its {member}: {error:.500}"
                )));
            };
            size += page.bytes().len();
            items.extend(listed);
            match page.text(Field::NextCursor) {
                Some(_) if size > MAX_LIST_BYTES => break,
                Some(cursor) => params["cursor"] = cursor.into(),
                None => return Ok(Some(items)),
            }
        }
        Err(unexpected(&format!(
            "sent a list of {member} that does not end"
        )))
    }

    /// Tries the handshake, which more servers know.
    async fn open(&mut self) -> Result<Opening, Failure> {
        let own = json!({"name": "guard", "version": env!("CARGO_PKG_VERSION")});
        let params =
            json!({"protocolVersion": LAST_LEGACY_REVISION, "capabilities": {}, "clientInfo": own});
        let answer = self.ask("initialize", &params).await?;
        let Some(revision) = answer.text(Field::OfferedRevision) else {
            let params = json!({"_meta": {
                "io.modelcontextprotocol/protocolVersion": FIRST_MODERN_REVISION,
                "io.modelcontextprotocol/clientCapabilities": {},
                "io.modelcontextprotocol/clientInfo": own,
            }});
            return Ok(Opening {
                params,
                capabilities: None,
            });
        };
        if let Wire::Streamable(_, headers) = &mut self.wire {
            headers.extend(
                revision
                    .parse()
                    .ok()
                    .map(|revision| (mcp_headers::REVISION, revision)),
            );
        }
        self.send(reply::initialized()).await?;
        Ok(Opening {
            params: json!({}),
            capabilities: answer.value(Field::Capabilities).ok(),
        })
    }

    async fn ask(&mut self, method: &str, params: &Value) -> Result<Message, Failure> {
        self.requests += 1;
        let id = Id::Number(self.requests);
        if let Some(mut response) = self.send(reply::request(&id, method, params)).await? {
            return response.answer(MAX_LIST_BYTES).await;
        }
        loop {
            let frame = match &mut self.wire {
                Wire::Stdio(_, _, lines) => lines.next().await,
                Wire::Sse(_, _, stream) => {
                    stream.next(MAX_LIST_BYTES).await?.map(|event| event.data)
                }
                Wire::Streamable(..) => None,
            };
            let frame =
                frame.ok_or_else(|| unexpected(&format!("ended before it answered {method}")))?;
            if frame.is_too_large() {
                return Err(unexpected("sent a message that is too large"));
            }
            let Ok(Packet::Single(message)) = frame.parse(Peer::Server) else {
                continue;
            };
            match message.role() {
                Role::Response(Some(answered)) if *answered == id => return Ok(message),
                Role::Request(asked) => {
                    let refusal = reply::error(
                        Some(asked),
                        reply::METHOD_NOT_FOUND,
                        "This client only lists what a server offers.",
                    );
                    self.send(refusal).await?;
                }
                _ => {}
            }
        }
    }

    /// Returns the response that holds the answer, where the transport has one.
    async fn send(&mut self, message: Bytes) -> Result<Option<Response>, Failure> {
        match &mut self.wire {
            Wire::Stdio(_, stdin, _) => {
                let written = stdin.write_all(&[&*message, b"\n"].concat()).await;
                written
                    .map(|()| None)
                    .map_err(|_| unexpected("ended before it read a request"))
            }
            Wire::Sse(remote, endpoint, _) => {
                let response = remote
                    .send_to(endpoint, &Method::POST, &HeaderMap::new(), &message)
                    .await?;
                match response.status.is_success() {
                    true => Ok(None),
                    false => Err(unexpected(&format!("answered HTTP {}", response.status))),
                }
            }
            Wire::Streamable(remote, session) => {
                let mut headers = session.clone();
                let modern = Message::parse(message.clone(), Peer::Server)
                    .ok()
                    .filter(Message::is_modern);
                headers.extend(
                    modern
                        .map(|request| mcp_headers::derive(&request, &[]))
                        .unwrap_or_default(),
                );
                let response = remote.send(Method::POST, &headers, &message).await?;
                session.extend(
                    response
                        .headers
                        .get(SESSION_ID)
                        .map(|id| (SESSION_ID, id.clone())),
                );
                Ok(Some(response))
            }
        }
    }

    async fn close(self) {
        match self.wire {
            Wire::Stdio(backend, stdin, _) => {
                drop(stdin);
                backend.end().await;
            }
            Wire::Streamable(remote, headers) if headers.contains_key(SESSION_ID) => {
                let _ = remote.send(Method::DELETE, &headers, &Bytes::new()).await;
            }
            Wire::Streamable(..) | Wire::Sse(..) => {}
        }
    }
}
