//! Which HTTP headers cross the guard, and which requests are local.

use std::net::IpAddr;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::uri::{Authority, Uri};

use super::Error;

pub const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
pub const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
pub const JSON: &str = "application/json";
pub const JSON_VALUE: HeaderValue = HeaderValue::from_static(JSON);
pub const EVENT_STREAM: &str = "text/event-stream";

/// The headers that are passed on, in either direction. All others stop at the guard: above all
/// credentials, cookies and challenges, and the session id, of which each side has its own.
///
/// The values are copied, because a clone would keep the connection's whole read buffer alive.
pub fn passed_on(headers: &HeaderMap) -> HeaderMap {
    let passes = |name: &HeaderName| match name.as_str() {
        "accept" | "user-agent" | "last-event-id" | "allow" | "retry-after" => true,
        "traceparent" | "tracestate" | "baggage" => true,
        other => other.starts_with("mcp-") && name != SESSION_ID,
    };
    let passing = headers.iter().filter(|(name, _)| passes(name));
    passing
        .filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?)))
        .collect()
}

/// The `Accept` header that Streamable HTTP asks for.
pub fn accepting(method: &http::Method) -> HeaderMap {
    let accepted = match *method {
        http::Method::GET => EVENT_STREAM,
        _ => "application/json, text/event-stream",
    };
    HeaderMap::from_iter([(header::ACCEPT, HeaderValue::from_static(accepted))])
}

/// A header that decides something and is given twice, so that two readers could differ on it.
pub fn repeated(headers: &HeaderMap) -> Option<&HeaderName> {
    if headers.len() == headers.keys_len() {
        return None;
    }
    let decides = |name: &str| {
        name.starts_with("mcp-")
            || ["host", "origin", "authorization", "content-type"].contains(&name)
    };
    let twice = |name: &&HeaderName| headers.get_all(*name).iter().nth(1).is_some();
    headers
        .keys()
        .filter(|name| decides(name.as_str()))
        .find(twice)
}

pub fn text<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers
        .get(name)
        .map(|value| value.to_str().unwrap_or_default())
}

pub fn has_content_type(headers: &HeaderMap, wanted: &str) -> bool {
    let given = headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
    let kind = given.and_then(|given| given.split(|byte| *byte == b';').next());
    kind.is_some_and(|kind| kind.trim_ascii().eq_ignore_ascii_case(wanted.as_bytes()))
}

pub fn accepts_events(headers: &HeaderMap) -> bool {
    let names_them = |value: &HeaderValue| {
        let list = value.to_str().unwrap_or_default();
        list.contains(EVENT_STREAM) || list.contains("/*")
    };
    let mut lists = headers.get_all(header::ACCEPT).iter().peekable();
    lists.peek().is_none() || lists.any(names_them)
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = text(headers, &header::AUTHORIZATION)?.split_once(' ')?;
    scheme
        .eq_ignore_ascii_case("bearer")
        .then_some(token.trim())
}

/// Reads the values of `--header`.
pub fn parse(lines: &[String]) -> Result<HeaderMap, Error> {
    let mut headers = HeaderMap::new();
    for line in lines {
        let text = match line.strip_prefix('@') {
            Some(path) => {
                std::fs::read_to_string(path).map_err(|cause| Error::file(path.as_ref(), cause))?
            }
            None => line.clone(),
        };
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            let (name, value) = line.split_once(':').ok_or(Error::HeaderSyntax)?;
            let name = HeaderName::try_from(name.trim()).map_err(|_| Error::HeaderSyntax)?;
            let mut value = HeaderValue::try_from(value.trim()).map_err(|_| Error::HeaderSyntax)?;
            if [
                header::CONTENT_LENGTH,
                header::TRANSFER_ENCODING,
                SESSION_ID,
            ]
            .contains(&name)
            {
                return Err(Error::HeaderReserved(name));
            }
            value.set_sensitive(true);
            headers.append(name, value);
        }
    }
    Ok(headers)
}

/// The address that `host` spells, if it is no name.
pub fn address(host: &str) -> Option<IpAddr> {
    host.trim_start_matches('[')
        .trim_end_matches(']')
        .parse()
        .ok()
}

/// Whether a `Host` header is safe from DNS rebinding, which needs a name that an attacker owns.
pub fn is_own_host(header: &str, allowed: &[String]) -> bool {
    let authority = header.parse::<Authority>();
    authority.is_ok_and(|authority| {
        let named = |name: &str| authority.host().eq_ignore_ascii_case(name);
        address(authority.host()).is_some()
            || named("localhost")
            || allowed.iter().any(|name| named(name))
    })
}

/// Whether a page from this `Origin` may use the listener.
pub fn is_trusted_origin(header: &str, allowed: &[String]) -> bool {
    let is_local =
        |host: &str| host == "localhost" || address(host).is_some_and(|ip| ip.is_loopback());
    let origin = header.parse::<Uri>().unwrap_or_default();
    origin.scheme().is_some() && origin.host().is_some_and(is_local)
        || allowed
            .iter()
            .any(|origin| origin.trim_end_matches('/').eq_ignore_ascii_case(header))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn look_alikes_are_not_local() {
        for host in [
            "localhost:1",
            "LOCALHOST",
            "127.0.0.1:80",
            "[::1]:80",
            "lab.test:8",
        ] {
            assert!(is_own_host(host, &["lab.test".into()]), "{host}");
        }
        for host in [
            "",
            "localhost.evil.test",
            "127.0.0.1.evil.test",
            "localhost@evil.test",
        ] {
            assert!(!is_own_host(host, &[]), "{host}");
        }
        for origin in ["http://localhost:6274", "https://[::1]", "https://app.test"] {
            assert!(
                is_trusted_origin(origin, &["https://app.test/".into()]),
                "{origin}"
            );
        }
        for origin in [
            "",
            "null",
            "http://localhost.evil.test",
            "http://192.0.2.1",
            "http://app.test",
        ] {
            assert!(
                !is_trusted_origin(origin, &["https://app.test".into()]),
                "{origin}"
            );
        }
    }
}
