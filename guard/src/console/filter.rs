//! Picks records, for `log`, `report` and `replay`.

use std::time::{SystemTime, UNIX_EPOCH};

use guard_audit::{self as audit, Event, Record};

/// A record must fit every field that is set.
#[derive(Default)]
pub struct Filter {
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
    pub domain: Option<String>,
    pub grant: Option<String>,
    pub tool: Option<String>,
    pub event: Vec<String>,
    pub denied: bool,
}

impl Filter {
    pub fn picks(&self, record: &Record) -> bool {
        let event = &record.event;
        let (grant, tool) = match event {
            Event::Call(call) => (
                Some(&*call.grant),
                (call.kind == guard_audit::CallKind::Tool).then_some(&*call.name),
            ),
            _ => (None, None),
        };
        let fits = |wanted: &Option<String>, found| wanted.is_none() || wanted.as_deref() == found;
        self.since.is_none_or(|since| record.time >= since)
            && self.until.is_none_or(|until| record.time <= until)
            && fits(&self.domain, Some(&record.domain))
            && fits(&self.grant, grant)
            && fits(&self.tool, tool)
            && (self.event.is_empty() || self.event.iter().any(|word| word == event.word()))
            && (!self.denied || event.is_denial())
    }
}

pub fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    if let Ok(span) = guard_types::duration::parse(text) {
        let then = audit::now().checked_sub(span);
        return Ok(then.unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH));
    }
    // A date, a time to the minute, or a whole one.
    ["T00:00:00", ":00", ""]
        .iter()
        .map(|rest| format!("{}{rest}", text.trim_end_matches('Z')))
        .find_map(|whole| humantime::parse_rfc3339_weak(&whole).ok())
        .ok_or("give a span such as 90m or 2d, or a UTC time such as 2030-01-31T14:00")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_spans_dates_and_times() {
        let seconds =
            |text| parse_time(text).map(|t| t.duration_since(UNIX_EPOCH).unwrap().as_secs());
        assert_eq!(seconds("1970-01-02"), Ok(86_400));
        assert_eq!(seconds("1970-01-02 00:01"), Ok(86_460));
        assert_eq!(seconds("1970-01-02T00:01:05Z"), Ok(86_465));
        assert_eq!(seconds("9000years"), Ok(0));
        assert!(seconds("1970-01-02T00:01:05+02:00").is_err());
        assert!(seconds("yesterday").is_err());
    }
}
