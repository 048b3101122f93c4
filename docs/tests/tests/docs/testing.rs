//! Runs the example of docs/testing.md.

use std::time::Duration;

use tonic::{Request, Response, Status};

use crate::fragments::pb::{
    Line, Receipt,
    ledger_client::LedgerClient,
    ledger_server::{Ledger, LedgerServer},
};

struct SlowLedger {
    delay: Duration,
}

#[tonic::async_trait]
impl Ledger for SlowLedger {
    async fn append(&self, _: Request<Line>) -> Result<Response<Receipt>, Status> {
        tokio::time::sleep(self.delay).await;
        Ok(Response::new(Receipt::default()))
    }
}

include!(concat!(env!("OUT_DIR"), "/blocks/testing-1.rust"));
