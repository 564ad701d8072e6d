//! Reads `--state-dsn`. No error quotes it, since it holds passwords.

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};

use crate::error::Error;

const SENTINEL_PORT: u16 = 26379;

pub struct Dsn {
    /// The address without its users and passwords.
    pub name: String,
    /// With Sentinel, all but its host and port apply to the master.
    pub server: ConnectionInfo,
    /// The master's name, and the Sentinels that know it.
    pub sentinels: Option<(String, Vec<ConnectionInfo>)>,
}

impl Dsn {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let dsn = match scheme.to_ascii_lowercase().strip_suffix("+sentinel") {
            Some(scheme) => Self::of_sentinels(scheme, rest).ok_or(Error::BadSentinelAddress)?,
            None => Self::of_server(text).ok_or(Error::BadAddress)?,
        };
        match dsn.server.addr() {
            ConnectionAddr::TcpTls { insecure: true, .. } => Err(Error::Unverified),
            _ => Ok(dsn),
        }
    }

    fn of_server(text: &str) -> Option<Self> {
        let server = text.into_connection_info().ok()?;
        let (address, db) = (server.addr(), server.redis_settings().db());
        Some(Self {
            name: format!("{}://{address}/{db}", scheme_of(&server)),
            server,
            sentinels: None,
        })
    }

    /// `rest` is no URL, because it has several hosts. So each is read as a URL of its own.
    fn of_sentinels(scheme: &str, rest: &str) -> Option<Self> {
        let (authority, rest) = rest.split_once('/')?;
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        // In a query, `+` would be read as a space.
        let rest = rest.replace('+', "%2B");
        let url_of = |host| redis::parse_redis_url(&format!("{scheme}://{login}@{host}/{rest}"));
        let mut url = url_of(hosts.split(',').next()?)?;
        let path = url.path().trim_matches('/').replace("%2B", "+");
        let (master, db) = path.split_once('/').unwrap_or((&path, "0"));
        // An `@` here is the end of a password that was not escaped.
        if master.is_empty() || master.contains(['@', '%']) {
            return None;
        }
        let mut sentinel_login = RedisConnectionInfo::default();
        for (key, value) in url.query_pairs() {
            sentinel_login = match &*key {
                "sentinel_user" => sentinel_login.set_username(value),
                "sentinel_password" if !value.is_empty() => sentinel_login.set_password(value),
                _ => return None,
            };
        }
        let sentinel = |host| {
            let mut url = url_of(host)?;
            url.set_port(url.port().or(Some(SENTINEL_PORT))).ok()?;
            url.set_path("");
            let info = url.into_connection_info().ok()?;
            let is_tcp = !matches!(info.addr(), ConnectionAddr::Unix(_));
            is_tcp.then(|| info.set_redis_settings(sentinel_login.clone()))
        };
        let sentinels: Vec<_> = hosts.split(',').map(sentinel).collect::<Option<_>>()?;
        url.set_path(db);
        let server = url.into_connection_info().ok()?;
        let hosts: Vec<_> = sentinels.iter().map(|it| it.addr().to_string()).collect();
        let (scheme, db) = (scheme_of(&server), server.redis_settings().db());
        Some(Self {
            name: format!("{scheme}+sentinel://{}/{master}/{db}", hosts.join(",")),
            server,
            sentinels: Some((master.to_owned(), sentinels)),
        })
    }
}

pub fn has_tls(server: &ConnectionInfo) -> bool {
    matches!(server.addr(), ConnectionAddr::TcpTls { .. })
}

fn scheme_of(server: &ConnectionInfo) -> &'static str {
    if has_tls(server) { "rediss" } else { "redis" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(server: &ConnectionInfo) -> (Option<&str>, Option<&str>, i64) {
        let settings = server.redis_settings();
        (settings.username(), settings.password(), settings.db())
    }

    #[test]
    fn the_master_and_the_sentinels_each_get_only_their_own_login() {
        let text =
            "rediss+sentinel://me:p%2F,w@a,b:7/lab/3?sentinel_user=s&sentinel_password=x+y%26";
        let dsn = Dsn::parse(text).unwrap();
        assert_eq!(dsn.name, "rediss+sentinel://a:26379,b:7/lab/3");
        assert_eq!(login(&dsn.server), (Some("me"), Some("p/,w"), 3));
        let (master, sentinels) = dsn.sentinels.unwrap();
        assert_eq!((&*master, sentinels.len()), ("lab", 2));
        for sentinel in &sentinels {
            assert_eq!(login(sentinel), (Some("s"), Some("x+y&"), 0));
            assert!(has_tls(sentinel));
        }
        let dsn = Dsn::parse("redis+sentinel://:pw@[::1]/lab").unwrap();
        assert_eq!(login(&dsn.sentinels.unwrap().1[0]), (None, None, 0));
    }

    #[test]
    fn a_doubtful_address_is_refused() {
        for rest in [
            "a",
            "a/",
            "a,/lab",
            "a,b:port/lab",
            "a/lab/db",
            "a/lab/1/2",
            "a/lab?password=x",
            "a/lab?sentinel_password=",
            "me:1/secret@a",
            "me:1?secret@a/lab",
            "me:1#secret@a/lab",
        ] {
            let parsed = Dsn::parse(&format!("redis+sentinel://{rest}"));
            assert!(matches!(parsed, Err(Error::BadSentinelAddress)), "{rest}");
        }
        for text in ["rediss://a/#insecure", "rediss+sentinel://a/lab#insecure"] {
            assert!(matches!(Dsn::parse(text), Err(Error::Unverified)), "{text}");
        }
    }
}
