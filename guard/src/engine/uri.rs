//! The form in which a resource's URI is matched against a policy.

/// `uri` with its escapes decoded and its scheme in lower case.
/// `None` if a server could read it as lying somewhere else than it seems to.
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
    // A file system reads `a//b` as `a/b`.
    let path = text
        .split_once("://")
        .map_or(text.as_str(), |(_, path)| path);
    let doubles = text.starts_with("file:") && path.contains("//");
    (!climbs && !hides && !doubles).then_some(text)
}
