//! Tests a real server on loopback, through raw HTTP/2 and through tonic's client.

mod access;
mod admin;
mod batcher;
mod builtin_services;
mod connections;
mod deadlines;
mod dispatch;
mod drain;
mod fairness;
mod health;
mod holds;
mod inline;
mod layers;
mod limits;
mod memory;
mod paused_clock;
mod protocol;
mod services;
mod slow_readers;
mod sockets;
mod spans;
mod streams;
mod support;
mod threads;
mod timeouts;
mod tonic_middleware;
