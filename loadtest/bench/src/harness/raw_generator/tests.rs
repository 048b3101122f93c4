use std::{collections::HashSet, time::Duration};

use bytes::Buf;
use clap::Parser;
use raincheck_bench::Baseline;
use raincheck_http2::{Config, Event, FieldBuffer, OutgoingField, StreamId};

use super::{
    LoadModel, RawGenerator,
    connection::Connection,
    header_blocks::{BLOCK_COUNT, HeaderBlocks},
    tally::Tally,
};
use crate::harness::find_free_address;

/// A generator's connection with a 1 s timeout, and a server that enforces its own limits.
struct Pair {
    client: Connection,
    server: raincheck_http2::Connection,
    tally: Tally,
    variable_values: HashSet<Vec<u8>>,
}

impl Pair {
    fn new(config: Config, call_count: u32) -> Self {
        let mut client = Connection::new(HeaderBlocks::encode(0, 1, Duration::from_secs(1)), 1.0);
        let mut tally = Tally { seconds: 0.0..1.0, ..Tally::default() };
        (0..call_count).for_each(|_| client.schedule_call(0.0, &mut tally));
        let server = raincheck_http2::Connection::new_server(config).unwrap();
        Self { client, server, tally, variable_values: HashSet::new() }
    }

    /// Delivers the server's output and then the client's, and returns the new requests.
    fn exchange(&mut self, now: f64) -> Vec<StreamId> {
        let output = self.server.output_mut();
        let bytes = output.copy_to_bytes(output.remaining());
        self.client.receive(&mut &bytes[..], now, &mut self.tally).unwrap();
        self.client.send_calls(now, &mut self.tally);
        let bytes = std::mem::take(&mut self.client.output);
        let (mut input, mut fields, mut requests) =
            (&bytes[..], FieldBuffer::default(), Vec::new());
        while let Some(event) = self.server.receive(&mut input, &mut fields).unwrap() {
            if let Event::Request { stream_id, block, .. } = event {
                requests.push(stream_id);
                let variable = fields.get(block).fields().skip(3);
                self.variable_values.extend(variable.map(|field| field.value.to_vec()));
            }
        }
        requests
    }

    fn respond(&mut self, stream_ids: &[StreamId], body_bytes: usize, status: &str) {
        for &id in stream_ids {
            self.server
                .send_headers(id, [OutgoingField::indexed(":status", "200")], false)
                .unwrap();
            self.server.send_data(id, &mut &vec![0; body_bytes][..], false).unwrap();
            self.server
                .send_headers(id, [OutgoingField::indexed("grpc-status", status)], true)
                .unwrap();
        }
    }
}

const RESPONSE_BYTES: usize = 71;

#[test]
fn calls_have_distinct_values_and_stay_within_the_connection_window() {
    let config = Config {
        connection_window_bytes: 65_535,
        max_concurrent_streams: None,
        ..Config::default()
    };
    let mut pair = Pair::new(config, 2000);
    let request_count: usize = (0..10).map(|_| pair.exchange(0.0).len()).sum();
    assert_eq!(request_count, 2000);
    assert_eq!(pair.variable_values.len(), 2 * BLOCK_COUNT as usize);
}

#[test]
fn calls_wait_for_the_current_stream_limit_until_their_deadline() {
    let mut pair = Pair::new(Config { max_concurrent_streams: Some(4), ..Config::default() }, 10);
    let requests = pair.exchange(0.0);
    assert_eq!(requests.len(), 4);
    pair.server.set_max_concurrent_streams(2);
    pair.respond(&requests, RESPONSE_BYTES, "0");
    let requests = pair.exchange(0.9);
    assert_eq!(requests.len(), 2);
    pair.respond(&requests, RESPONSE_BYTES, "0");
    assert_eq!(pair.exchange(1.1), []);
    let Tally { scheduled_count, sent_count, ok_count, .. } = pair.tally;
    assert_eq!([scheduled_count, sent_count, ok_count], [10, 6, 4]);
    assert_eq!(pair.client.call_count(), 0);
}

#[test]
fn only_a_whole_response_with_status_zero_is_ok() {
    let mut pair = Pair::new(Config::default(), 7);
    let requests = pair.exchange(0.0);
    pair.respond(&requests[..2], RESPONSE_BYTES, "14");
    pair.respond(&requests[2..4], RESPONSE_BYTES, "0");
    pair.respond(&requests[4..], RESPONSE_BYTES - 1, "0");
    pair.exchange(0.0);
    assert_eq!((pair.tally.ok_count, pair.client.call_count()), (2, 0));
}

#[test]
fn tonic_serves_both_header_encodings() {
    let address = find_free_address().unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(Baseline::parse_from(["tonic", "--listen", &address]).serve_on_tonic());
    let connect = |_| {
        std::thread::sleep(Duration::from_millis(10));
        RawGenerator::connect(&address, 2, Duration::from_secs(60)).ok()
    };
    let mut generator = (0..3000).find_map(connect).expect("the server did not start");
    let load = LoadModel::RatePerSecond(4096.0);
    assert_eq!(generator.run_without_failures(load, 0.25).unwrap(), 1024);
}
