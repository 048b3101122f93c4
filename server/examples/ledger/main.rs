//! A service that responds after two files are synced, without blocking a thread on either sync.
//!
//! ```sh
//! cargo run -p raincheck-examples --example ledger -- 127.0.0.1:50051 .
//! grpcurl -plaintext -d '{"text": "paid 5"}' 127.0.0.1:50051 examples.Ledger/Append
//! ```

mod journal;

use std::{env, error::Error, path::Path};

use raincheck::RequestExt;
use raincheck_examples::{
    FILE_DESCRIPTOR_SET, Line, Receipt,
    ledger_server::{Ledger, LedgerServer},
};
use tonic::{Request, Response, Status};

use crate::journal::Journal;

struct LedgerService {
    journal: Journal,
    audit: Journal,
}

#[tonic::async_trait]
impl Ledger for LedgerService {
    async fn append(&self, request: Request<Line>) -> Result<Response<Receipt>, Status> {
        let hold = request.postpone()?; // The response now waits for this hold,
        let entry = format!("{:?} appended a line", request.remote_addr());
        self.audit.append(entry, hold.fork()); // and for the forked hold.
        let number = self.journal.append(request.into_inner().text, hold);
        Ok(Response::new(Receipt { number })) // The thread is free for the next call.
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, address, directory] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: ledger ADDRESS DIRECTORY".into());
    };
    let journal = Journal::open(&Path::new(directory).join("journal.txt"))?;
    let audit = Journal::open(&Path::new(directory).join("audit.txt"))?;
    raincheck::Server::builder()
        .add_service(LedgerServer::new(LedgerService { journal, audit }))
        .reflection(FILE_DESCRIPTOR_SET)
        .serve_with_shutdown(address.parse()?, async { _ = tokio::signal::ctrl_c().await })
        .await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use raincheck::testing::TestCall;

    use super::*;

    #[tokio::test]
    async fn append_fails_when_audit_sync_fails() {
        let journal = Journal::start(0, |_| Ok(())).unwrap();
        let audit = Journal::start(0, |_| Err(std::io::Error::other("sync failed"))).unwrap();
        let call = TestCall::new();
        let result = LedgerService { journal, audit }.append(call.request(Line::default())).await;
        assert!(result.is_ok());
        assert_eq!(call.reply(result).await.unwrap_err().message(), "sync failed");
    }
}
