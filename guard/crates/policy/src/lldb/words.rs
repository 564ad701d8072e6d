//! Cuts a command's arguments into words, as LLDB's `Args` does.

/// The words with their quotes removed. `None` for an open quote.
pub(super) fn unquoted(text: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let (mut word, mut quote) = (None::<String>, None);
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match (character, quote) {
            // Before any other character a backslash stands for itself.
            ('\\', None | Some('"')) => {
                let special = if quote.is_some() { "\\\"" } else { "\\\"' \t`" };
                let escaped = characters.next_if(|next| special.contains(*next));
                word.get_or_insert_default().push(escaped.unwrap_or('\\'));
            }
            (' ' | '\t', None) => words.extend(word.take()),
            ('"' | '\'', None) => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            _ if quote == Some(character) => quote = None,
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}
