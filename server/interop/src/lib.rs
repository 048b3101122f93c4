//! gRPC's published interoperability cases: the service on Raincheck's server, and the cases
//! through its channel. `.ci/checks/interop.sh` tests each against Python's gRPC.

pub mod cases;
pub mod service;

/// The messages and the stubs.
#[allow(missing_docs)]
pub mod proto {
    tonic::include_proto!("grpc.testing");
}

const ECHO_INITIAL: &str = "x-grpc-test-echo-initial";
const ECHO_TRAILING: &str = "x-grpc-test-echo-trailing-bin";

fn payload(size: i32) -> Option<proto::Payload> {
    Some(proto::Payload { body: vec![0; size.try_into().unwrap_or_default()] })
}

#[cfg(test)]
#[tokio::test]
async fn channel_passes_interop_cases_against_server() {
    let listener = raincheck::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(service::serve(listener));
    cases::run(&address).await.unwrap();
}
