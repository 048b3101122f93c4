//! Settings that both the server and its connections read. The builder in `server` sets them.

mod call_end;
mod file_descriptors;
mod hooks;
mod http_config;
mod origins;
mod server_tls_config;
mod tls;
mod transport;

pub use raincheck_wire::tls::{TlsError, rustls};

pub use self::{
    call_end::CallEnd,
    file_descriptors::reserved_file_descriptors,
    server_tls_config::{Identity, ServerTlsConfig},
    tls::{ClientCertificates, Tls},
};
pub(crate) use self::{
    file_descriptors::{FileDescriptorGuard, has_free_descriptor, read_connection_capacity},
    hooks::Hooks,
    http_config::HttpConfig,
    origins::AllowedOrigins,
    tls::SharedTlsConfig,
    transport::TransportConfig,
};
