//! Runs the example of docs/batching.md.

use std::error::Error;

use raincheck::testing::TestCall;
use tonic::{Response, Status};

type Input = String;
type Output = usize;

fn run_model(inputs: Vec<Input>) -> Result<Vec<Output>, Status> {
    Ok(inputs.iter().map(String::len).collect())
}

#[tokio::test]
async fn batcher_responds_with_the_output_of_the_model() -> Result<(), Box<dyn Error>> {
    let server = raincheck::Server::builder();
    let request = TestCall::new().request("four".to_owned());
    let response: Result<Response<Output>, Status> =
        include!(concat!(env!("OUT_DIR"), "/blocks/batching-1.rust"));
    assert_eq!(response?.into_inner(), 4);
    Ok(())
}
