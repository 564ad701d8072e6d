//! Finds the master through Sentinel.
//!
//! The library's own Sentinel client has no time-outs, so one Sentinel that hangs would stop all
//! counting for good.

use std::collections::VecDeque;
use std::time::Instant;

use redis::{ConnectionAddr, ConnectionInfo, Role};

use super::server::Server;
use crate::error::Error;
use guard_types::text::printable;

pub struct Sentinels {
    master: String,
    /// The first is asked until it fails, or the master that it names does.
    sentinels: VecDeque<Server>,
}

impl Sentinels {
    pub fn new(master: String, sentinels: Vec<ConnectionInfo>) -> Self {
        let server =
            |info: ConnectionInfo| Server::new(format!("the Sentinel {}", info.addr()), info);
        let sentinels = sentinels.into_iter().map(server).collect();
        Self { master, sentinels }
    }

    /// Points `server` at the master. A Sentinel must name it and it must agree, since after a
    /// failover either may be out of date for a while.
    pub fn follow(&mut self, server: &mut Server, deadline: Instant) -> Result<(), Error> {
        let (host, port) = self.master_address(deadline)?;
        let name = format!("the master {}:{port}", printable(&host));
        if name != server.name {
            log::info!("counts are kept in {name}");
            *server = Server::new(name, moved(server.info().clone(), host, port));
        }
        match server.ask(&redis::cmd("ROLE"), deadline)? {
            Role::Primary { .. } => Ok(()),
            _ => Err(Error::unavailable(
                &server.name,
                "it is no longer the master, and Sentinel has not named another yet",
            )),
        }
    }

    /// Asks another Sentinel first from now on. One that is cut off from its peers still answers,
    /// and names the old master.
    pub fn turn_to_the_next(&mut self) {
        self.sentinels.rotate_left(1);
    }

    /// The first answer. If there is none, an error that is no outage comes before one that is.
    fn master_address(&mut self, deadline: Instant) -> Result<(String, u16), Error> {
        let mut question = redis::cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(&self.master);
        let (mut outages, mut fault) = (Vec::new(), None);
        for untried in (1..=self.sentinels.len() as u32).rev() {
            // Each leaves an equal share of the time to the others, and to the master.
            let now = Instant::now();
            let share = deadline.saturating_duration_since(now) / (untried + 1);
            let sentinel = &mut self.sentinels[0];
            match sentinel.ask(&question, now + share) {
                Ok(Some(address)) => return Ok(address),
                Ok(None) => {
                    let master = &self.master;
                    let cause = format!("it knows no master {master}; correct it in --state-dsn");
                    fault = Some(Error::unusable(&sentinel.name, cause));
                }
                Err(Error::Unavailable { store, cause }) => {
                    outages.push(format!("{store}: {cause}"));
                }
                Err(error) => fault = Some(error),
            }
            self.turn_to_the_next();
        }
        Err(fault.unwrap_or_else(|| Error::unavailable("every Sentinel", outages.join("; "))))
    }
}

/// `info` at another address, with the same login and the same use of TLS.
fn moved(info: ConnectionInfo, host: String, port: u16) -> ConnectionInfo {
    let address = match info.addr() {
        ConnectionAddr::TcpTls { tls_params, .. } => ConnectionAddr::TcpTls {
            host,
            port,
            insecure: false,
            tls_params: tls_params.clone(),
        },
        _ => ConnectionAddr::Tcp(host, port),
    };
    info.set_addr(address)
}
