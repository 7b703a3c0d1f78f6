//! Opens the job's store, which may not be there yet.

use std::time::Duration;

use super::action::{Action, Loss, Refusal, Reply};
use super::diagnosis::unavailable;
use super::machine::Io;
use super::{Outcome, Request};

pub(super) async fn jobs_store(request: &Request, io: &Io, until: Duration) -> Outcome {
    let timing = &request.timing;
    let mut next_log = timing.first_log.min(until / 2);
    io.mailbox().deadline = until;
    loop {
        let further = None;
        let refusal = match io.ask(Action::Use { further, until }).await {
            Reply::Refused(Refusal::Final(failure)) => return Err(failure),
            Reply::Refused(refusal) => refusal,
            Reply::Lost(Loss::Failed(cause)) => Refusal::Unreachable(cause),
            Reply::Lost(loss) => {
                let suspended = io.mailbox().time.suspended;
                return Err(unavailable::lost(request, loss, until, suspended));
            }
            _ => return Ok(()),
        };
        let waited = io.now();
        if waited >= until {
            return Err(unavailable::never_opened(request, &refusal, until));
        }
        if waited >= next_log {
            next_log = waited + waited.min(timing.longest_log_gap);
            io.log(unavailable::still_closed(request, &refusal, waited))
                .await;
        }
        // A tenth of the time so far: never much later than the server, and never a flood.
        let pause = (waited / 10).clamp(timing.shortest_retry, timing.longest_retry);
        io.sleep(pause.min(until - waited)).await;
    }
}
