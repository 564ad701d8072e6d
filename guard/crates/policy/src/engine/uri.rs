//! The form in which a resource's URI is matched against a policy.

use crate::model::Policy;

/// The name under which `policy` judges `uri`.
/// `None` if a server could read it as lying somewhere else than it seems to.
pub fn name_in(policy: &Policy, uri: &str) -> Option<String> {
    let section = &policy.resources;
    let name = plain(uri)?;
    // A server may ignore a query, a fragment or a last slash, so they must not shed a rule.
    let bare = name.split(['?', '#']).next()?.trim_end_matches('/');
    let (name, bare) = (as_written(policy, &name), as_written(policy, bare));
    let (_, applying) = section.find(name);
    let sheds = section.find(bare).1.any(|entry| {
        let restricts = entry.action.is_some()
            || !(entry.rules.is_empty() && entry.limits.is_empty() && entry.count_rules.is_empty());
        restricts && !applying.clone().any(|other| std::ptr::eq(entry, other))
    });
    (!sheds).then(|| name.to_owned())
}

/// The policy's own spelling of the plain URI `name`, if it gives one in full.
fn as_written<'a>(policy: &'a Policy, name: &'a str) -> &'a str {
    (policy.resources.iter().map(|(key, _)| key))
        .filter(|key| !key.contains('*') && plain(key).as_deref() == Some(name))
        .min()
        .unwrap_or(name)
}

/// `uri` with its escapes decoded, and its scheme and a web host in lower case.
pub fn plain(uri: &str) -> Option<String> {
    let mut pieces = uri.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.extend(hex::decode(digits).ok()?);
        bytes.extend(rest.bytes());
    }
    let mut text = String::from_utf8(bytes).ok()?;
    let scheme = text.find(':').unwrap_or(0);
    text.get_mut(..scheme)?.make_ascii_lowercase();
    let climbs =
        (text.split(['/', '\\', '?', '#'])).any(|segment| matches!(segment.trim(), "." | ".."));
    let hides = text.contains(|c: char| c == '%' || c.is_control()) || text.trim() != text;
    if climbs || hides {
        return None;
    }
    match text.split_once(':') {
        Some(("file", _)) if uri.contains(['?', '#']) => None,
        Some(("file", rest)) => local_path(rest).map(|path| format!("file://{path}")),
        Some((scheme @ ("http" | "https"), rest)) => {
            let rest = rest.strip_prefix("//")?;
            let (host, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
            Some(format!("{scheme}://{}{path}", host.to_ascii_lowercase()))
        }
        _ => Some(text),
    }
}

/// The absolute path in what follows `file:`. Servers differ on what any other host means.
fn local_path(rest: &str) -> Option<&str> {
    let path = match rest.strip_prefix("//") {
        Some(rest) => {
            let (host, path) = rest.split_at(rest.find('/')?);
            (host.is_empty() || host.eq_ignore_ascii_case("localhost")).then_some(path)?
        }
        None => rest,
    };
    // A file system reads `a//b` as `a/b`, and a URL parser reads `a\b` so.
    (path.starts_with('/') && !path.contains("//") && !path.contains('\\')).then_some(path)
}
