//! Support for tests: [`serve`] runs a whole server in memory, on the test's own runtime and
//! clock, and [`TestCall`] tests a handler alone.

mod call;
mod server;

pub use self::{
    call::TestCall,
    server::{serve, serve_with_shutdown},
};
