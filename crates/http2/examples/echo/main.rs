//! Serves [`EchoService`] on a loopback port, which it prints, with a thread for each connection.

mod service;

use std::{
    io::{self, Read},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use bytes::Buf;
use raincheck_http2::Config;

use crate::service::EchoService;

fn main() -> io::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?);
    for socket in listener.incoming() {
        thread::spawn(|| serve_connection(socket?));
    }
    Ok(())
}

fn serve_connection(mut socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let config = Config { max_concurrent_streams: Some(100), ..Config::default() };
    let mut service = EchoService::new(config);
    let mut buffer = vec![0; 64 << 10];
    let mut received = Ok(());
    loop {
        io::copy(&mut service.connection.output_mut().reader(), &mut socket)?;
        if received.is_err() {
            // Closing with unread input would reset the connection, and lose the GOAWAY.
            socket.shutdown(Shutdown::Write)?;
            return io::copy(&mut socket, &mut io::sink()).map(drop);
        }
        match socket.read(&mut buffer)? {
            0 => return Ok(()),
            byte_count => received = service.receive(&buffer[..byte_count]),
        }
    }
}
