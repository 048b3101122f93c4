//! Schedules calls, and moves bytes between the connections and their sockets.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use mio::{Events, Interest, Poll, Token};

use super::{connection::Connection, header_blocks::HeaderBlocks, tally::Tally};

/// In an open loop, calls that become due within one tick are written together.
const TICK_SECONDS: f64 = 200e-6;

/// A closed loop sleeps until a response arrives, but retries a blocked write after this long.
const MAX_SLEEP: Duration = Duration::from_millis(1);

const READ_BYTES: usize = 256 * 1024;

#[derive(Clone, Copy)]
pub(crate) enum LoadModel {
    /// A closed loop with this many calls in flight on each connection.
    StreamsPerConnection(usize),
    /// An open loop with evenly spaced calls, which the connections take in turn.
    RatePerSecond(f64),
}

pub(crate) struct RawGenerator {
    address: SocketAddr,
    timeout_seconds: f64,
    poll: Poll,
    transports: Vec<Transport>,
}

struct Transport {
    socket: mio::net::TcpStream,
    connection: Connection,
    /// The start of a frame whose end has not arrived.
    partial_frame: Vec<u8>,
}

impl RawGenerator {
    pub(crate) fn connect(
        address: &str,
        connection_count: usize,
        call_timeout: Duration,
    ) -> Result<Self> {
        let mut generator = Self {
            address: address.parse()?,
            timeout_seconds: call_timeout.as_secs_f64(),
            poll: Poll::new()?,
            transports: Vec::new(),
        };
        for index in 0..connection_count {
            let header_blocks = HeaderBlocks::encode(index, connection_count, call_timeout);
            let mut transport = Transport {
                socket: generator.open_socket(index)?,
                connection: Connection::new(header_blocks, generator.timeout_seconds),
                partial_frame: Vec::new(),
            };
            transport.write()?;
            generator.transports.push(transport);
        }
        Ok(generator)
    }

    /// Applies `load` for `seconds`, and returns the number of calls. Fails unless all succeed.
    pub(crate) fn run_without_failures(&mut self, load: LoadModel, seconds: f64) -> Result<u64> {
        let Tally { scheduled_count, ok_count, .. } = self.run(load, seconds, 0.0..seconds)?;
        ensure!(ok_count == scheduled_count, "{ok_count} of {scheduled_count} calls succeeded");
        Ok(ok_count)
    }

    /// Applies `load` until the calls that are scheduled in `counted_seconds` have ended.
    pub(crate) fn count_outcomes(
        &mut self,
        load: LoadModel,
        counted_seconds: Range<f64>,
    ) -> Result<Tally> {
        self.run(load, counted_seconds.end + self.timeout_seconds, counted_seconds)
    }

    /// Schedules calls for `seconds`, then waits until all have ended.
    fn run(&mut self, load: LoadModel, seconds: f64, counted_seconds: Range<f64>) -> Result<Tally> {
        let mut tally = Tally { seconds: counted_seconds, ..Tally::default() };
        let mut events = Events::with_capacity(self.transports.len());
        let mut buffer = vec![0; READ_BYTES];
        let mut call_indexes = (0..self.transports.len()).cycle().zip(0_u32..).peekable();
        let started_at = Instant::now();
        let read_clock = || started_at.elapsed().as_secs_f64();
        loop {
            let now = read_clock();
            match load {
                LoadModel::StreamsPerConnection(stream_count) if now < seconds => {
                    for Transport { connection, .. } in &mut self.transports {
                        for _ in connection.call_count()..stream_count {
                            connection.schedule_call(now, &mut tally);
                        }
                    }
                }
                LoadModel::StreamsPerConnection(_) => {}
                LoadModel::RatePerSecond(rate) => {
                    let due_count = (rate * now.min(seconds)).ceil() as u32;
                    while let Some((index, call)) = call_indexes.next_if(|next| next.1 < due_count)
                    {
                        let connection = &mut self.transports[index].connection;
                        connection.schedule_call(f64::from(call) / rate, &mut tally);
                    }
                }
            }
            for index in 0..self.transports.len() {
                let transport = &mut self.transports[index];
                transport.connection.send_calls(now, &mut tally);
                if transport.write().is_err() {
                    self.reconnect(index)?;
                }
            }
            let is_idle = |transport: &Transport| transport.connection.call_count() == 0;
            if now >= seconds && self.transports.iter().all(is_idle) {
                return Ok(tally);
            }
            let mut sleep = MAX_SLEEP;
            if let LoadModel::RatePerSecond(_) = load {
                while read_clock() < now + TICK_SECONDS {}
                sleep = Duration::ZERO;
            }
            ignore_transient_error(self.poll.poll(&mut events, Some(sleep)))?;
            for Token(index) in events.iter().map(|event| event.token()) {
                if !self.transports[index].read(&mut buffer, read_clock, &mut tally)? {
                    self.reconnect(index)?;
                }
            }
        }
    }

    fn open_socket(&self, index: usize) -> Result<mio::net::TcpStream> {
        let socket = TcpStream::connect(self.address)?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let mut socket = mio::net::TcpStream::from_std(socket);
        self.poll.registry().register(&mut socket, Token(index), Interest::READABLE)?;
        Ok(socket)
    }

    fn reconnect(&mut self, index: usize) -> Result<()> {
        let socket = self.open_socket(index)?;
        let transport = &mut self.transports[index];
        transport.socket = socket;
        transport.connection.reset();
        transport.partial_frame.clear();
        Ok(())
    }
}

impl Transport {
    fn write(&mut self) -> io::Result<()> {
        let output = &mut self.connection.output;
        if !output.is_empty() {
            let written_bytes = ignore_transient_error(self.socket.write(output))?;
            output.drain(..written_bytes.unwrap_or(0));
        }
        Ok(())
    }

    /// Processes all that has arrived. Returns whether the socket is still open.
    fn read(
        &mut self,
        buffer: &mut [u8],
        read_clock: impl Fn() -> f64,
        tally: &mut Tally,
    ) -> Result<bool> {
        loop {
            let (start, rest) = buffer.split_at_mut(self.partial_frame.len());
            let byte_count = match ignore_transient_error(self.socket.read(rest)) {
                Ok(None) => return Ok(true),
                Ok(Some(0)) | Err(_) => return Ok(false),
                Ok(Some(byte_count)) => start.len() + byte_count,
            };
            start.copy_from_slice(&self.partial_frame);
            let mut input = &buffer[..byte_count];
            self.connection.receive(&mut input, read_clock(), tally)?;
            input.clone_into(&mut self.partial_frame);
            // A short read emptied the socket, so later bytes cause another event.
            if byte_count < buffer.len() {
                return Ok(true);
            }
        }
    }
}

fn ignore_transient_error<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}
