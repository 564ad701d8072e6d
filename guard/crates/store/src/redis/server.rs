//! The connection to one Redis server or Sentinel, and what its errors mean.

use std::error::Error as _;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Client, Cmd, Connection, ConnectionInfo, FromRedisValue, RedisError, RedisResult};

use super::dsn::has_tls;
use crate::error::Error;
use guard_types::text::printable;

/// The errors with which a server says that it will be back.
const OUTAGES: [&str; 4] = ["LOADING", "BUSY", "TRYAGAIN", "MASTERDOWN"];

const PORT_REMEDY: &str = "check that this is its TLS port";
const CLIENT_REMEDY: &str = "if it asks for a client certificate, \
                             give one that it trusts with --state-cert and --state-key";

/// How the library keeps the cause of an error.
type Source = Arc<dyn std::error::Error + Send + Sync>;

/// It connects on first use, and again after any error: a late answer must not be taken for the
/// next one.
pub struct Server {
    /// For errors. It holds no password.
    pub name: String,
    info: ConnectionInfo,
    connection: Option<Connection>,
}

impl Server {
    pub fn new(name: String, info: ConnectionInfo) -> Self {
        // Each command of the greeting would get a time-out of its own.
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        Self {
            name,
            info: info.set_redis_settings(settings),
            connection: None,
        }
    }

    pub fn info(&self) -> &ConnectionInfo {
        &self.info
    }

    /// Sends a command that is harmless to repeat. The server may have restarted since the last.
    pub fn ask<T: FromRedisValue>(&mut self, command: &Cmd, deadline: Instant) -> Result<T, Error> {
        let was_open = self.connection.is_some();
        match self.send(command, deadline) {
            Err(_) if was_open => self.send(command, deadline),
            answer => answer,
        }
    }

    /// Sends a command once, on the connection of the last one if that succeeded.
    pub fn send<T: FromRedisValue>(
        &mut self,
        command: &Cmd,
        deadline: Instant,
    ) -> Result<T, Error> {
        let is_handshake = self.connection.is_none() && has_tls(&self.info);
        let mut attempt = || {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => Client::open(self.info.clone())?
                    .get_connection_with_timeout(time_left(deadline)?)?,
            };
            connection.set_write_timeout(Some(time_left(deadline)?))?;
            connection.set_read_timeout(Some(time_left(deadline)?))?;
            let answer = command.query(&mut connection)?;
            self.connection = Some(connection);
            Ok(answer)
        };
        attempt().map_err(|error: RedisError| self.explain(&error, is_handshake))
    }

    /// An error is an outage only if it is known to be one, since an outage may let calls through.
    fn explain(&self, error: &RedisError, is_handshake: bool) -> Error {
        if error.kind() == redis::ErrorKind::AuthenticationFailed
            || matches!(error.code(), Some("NOAUTH" | "WRONGPASS"))
        {
            return Error::Unauthorised {
                store: self.name.clone(),
            };
        }
        let mut cause = match (error.is_timeout(), is_handshake) {
            // A plain Redis takes the start of a handshake for the start of a command, and waits.
            (true, true) => format!("it did not answer in time; if it runs, {PORT_REMEDY}"),
            (true, false) => "it did not answer in time".to_owned(),
            (false, _) => error.to_string(),
        };
        // A server that does not know a command repeats its arguments.
        if let Some(password) = self.info.redis_settings().password() {
            cause = cause.replace(password, "…");
        }
        let cause = printable(&cause);
        let source = error.source().and_then(|it| it.downcast_ref::<Source>());
        let io = source.and_then(|source| source.downcast_ref::<io::Error>());
        let tls = io.and_then(|io| io.get_ref()?.downcast_ref::<rustls::Error>());
        let remedy = match (tls, io.map(io::Error::kind)) {
            (Some(rustls::Error::InvalidCertificate(_)), _) => {
                "its certificate must be for that name, and signed by a CA in --state-ca"
            }
            (Some(rustls::Error::AlertReceived(_)), _) => CLIENT_REMEDY,
            (Some(_), _) => PORT_REMEDY,
            // The library loads them even where it is given others.
            _ if source.is_some_and(|source| source.is::<rustls_native_certs::Error>()) => {
                "the system's certificates must be readable, even with --state-ca; \
                 set SSL_CERT_FILE to your CA's file, and unset SSL_CERT_DIR"
            }
            // The reset that follows a server's alert can come before the alert is read.
            (
                _,
                Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof),
            ) if is_handshake => CLIENT_REMEDY,
            // SIGCONT interrupts a read that has a time-out, and the library then discards the answer.
            (_, Some(ErrorKind::Interrupted)) => {
                "the guard was suspended while it waited for the answer, so try again"
            }
            (_, Some(kind)) if kind != ErrorKind::PermissionDenied => {
                return Error::unavailable(&self.name, cause);
            }
            _ if error.code().is_some_and(|code| OUTAGES.contains(&code)) => {
                return Error::unavailable(&self.name, cause);
            }
            _ if is_handshake && error.kind() == redis::ErrorKind::InvalidClientConfig => {
                "check that --state-key is the key of --state-cert"
            }
            _ => "check the server's set-up, and its ACL for this user",
        };
        Error::unusable(&self.name, format!("{cause}; {remedy}"))
    }
}

fn time_left(deadline: Instant) -> RedisResult<Duration> {
    match deadline.saturating_duration_since(Instant::now()) {
        Duration::ZERO => Err(io::Error::from(ErrorKind::TimedOut).into()),
        left => Ok(left),
    }
}
