//! One client on the guard's standard streams.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::unix::pipe::Receiver;
use tokio::time::{sleep, timeout};

use crate::mcp::Peer;
use crate::runtime::proxy::principal::Principal;
use crate::runtime::proxy::session::{ReplyTo, Session, Tenancy, new_label};
use crate::runtime::proxy::{Ending, Error, Proxy};
use crate::transport::Outlet;
use crate::transport::pipe::{Lines, Stdio, write_lines};

/// How long a client that has closed its end may still be waiting for answers, as a script that
/// pipes in its requests does.
const FAREWELL: Duration = Duration::from_secs(3);
/// The status when a server that the guard did not launch is lost.
const SERVER_LOST: u8 = 1;

pub async fn serve(
    proxy: &Arc<Proxy>,
    grant: &str,
    ending: impl Future<Output = Ending>,
) -> Result<u8, Error> {
    let (mut stdio, input, output) = Stdio::open()?;
    let (outlet, inbox) = Outlet::open();
    let (principal, side) = (Principal::sole(grant), Some(outlet.clone()));
    let session = Session::open(proxy, &principal, new_label()?, Tenancy::Private, side).await?;
    let writer = tokio::spawn(write_lines(inbox, output));
    let lines = Lines::new(input, proxy.limits.max_message_size);
    let mut reader = tokio::spawn(read(lines, session.clone(), outlet.clone()));

    let status = tokio::select! {
        biased;
        ending = ending => {
            session.end(&ending.reason).await;
            Some(ending.status)
        }
        () = session.ended() => Some(session.exit_status.get().copied().unwrap_or(SERVER_LOST)),
        _ = &mut reader => None,
        () = outlet.closed() => None,
    };
    reader.abort();
    session.end("The client left.").await;
    proxy.chores.closed().await;
    let _ = timeout(FAREWELL, async {
        let _ = writer.await;
        stdio.flush().await;
    })
    .await;
    // A server that had to be signalled because its client left has not failed.
    let own_status = session
        .exit_status
        .get()
        .copied()
        .filter(|status| *status < 128);
    Ok(status.or(own_status).unwrap_or(0))
}

async fn left(lines: &Lines<Receiver>) -> std::io::Result<()> {
    lines.hung_up().await?;
    sleep(FAREWELL).await;
    Ok(())
}

/// Returns when the client has left.
async fn read(mut lines: Lines<Receiver>, session: Arc<Session>, outlet: Outlet) {
    while let Some(line) = lines.next().await {
        let reply_to = ReplyTo::shared(outlet.clone());
        session
            .submit(line.parse(Peer::Client), reply_to, None)
            .await;
        tokio::select! {
            biased;
            () = async { session.room().await; outlet.room().await } => {}
            // Stuck behind a peer that does not read, the end of the input would go unseen.
            Ok(()) = left(&lines) => return,
        }
    }
    let answered = async {
        while session.has_pending() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    let _ = timeout(FAREWELL, answered).await;
}
