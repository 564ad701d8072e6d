//! Carries messages between clients and a server, and puts each before the gate.
//!
//! A *front* speaks to clients, a *link* speaks to the server, and a [`session::Session`] joins
//! one to the other. Only the session judges, so every pairing of transports gets the same checks.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod catalog;
mod error;
mod front;
mod jobs;
mod lifetime;
mod link;
mod principal;
mod runtime;
mod session;
mod shared;

use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use guard_transport::Listener;

pub use catalog::{Offer, list_offer};
pub use error::Error;
pub use front::ListenerSettings;
pub use lifetime::Lifetime;
pub use runtime::block_on;
pub use shared::{Limits, Proxy, Server};

/// Serves the clients of `listener`, or else the one on the standard streams, until the guard
/// must end. Returns the exit status. `local_grant` names a client that shows no token.
///
/// The future is boxed so that its code is compiled here, and not in the caller's crate, which is
/// not optimised.
pub fn serve<'a>(
    proxy: &'a Arc<Proxy>,
    listener: Option<(Listener, ListenerSettings)>,
    local_grant: &'a str,
    lifetime: &'a mut Lifetime,
) -> LocalBoxFuture<'a, Result<u8, Error>> {
    Box::pin(async move {
        let ending = lifetime.ending();
        match listener {
            Some((listener, settings)) => {
                Ok(front::http::serve(proxy, listener, settings, local_grant, ending).await)
            }
            None => front::stdio::serve(proxy, local_grant, ending).await,
        }
    })
}
