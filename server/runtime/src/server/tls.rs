//! The builder method for TLS.

use super::builder::Server;
use crate::config::{ServerTlsConfig, Tls, TlsError};

/// An argument of [`Server::tls_config`].
#[diagnostic::on_unimplemented(
    note = "tonic's ServerTlsConfig and Identity have private fields: import both from raincheck"
)]
pub trait TlsSource {
    /// The server, in a `Result` if the configuration has yet to be parsed.
    type Output<L>;

    #[doc(hidden)]
    fn apply_to<L>(self, server: Server<L>) -> Self::Output<L>;
}

#[diagnostic::do_not_recommend]
impl<T: Into<Tls>> TlsSource for T {
    type Output<L> = Server<L>;

    fn apply_to<L>(self, server: Server<L>) -> Server<L> {
        server.control().set_tls_config(self);
        server
    }
}

impl TlsSource for ServerTlsConfig {
    type Output<L> = Result<Server<L>, TlsError>;

    fn apply_to<L>(self, server: Server<L>) -> Self::Output<L> {
        Ok(self.build()?.apply_to(server))
    }
}

impl<L> Server<L> {
    /// Serves every connection over TLS. [`Control::set_tls_config`](crate::Control::set_tls_config)
    /// renews it.
    ///
    /// With a [`Tls`] or a `rustls::ServerConfig`, this returns the server. With a
    /// [`ServerTlsConfig`] it returns a `Result`, as tonic does.
    ///
    /// The program chooses the crypto provider, with tonic's feature `tls-ring` or `tls-aws-lc`.
    pub fn tls_config<T: TlsSource>(self, tls: T) -> T::Output<L> {
        tls.apply_to(self)
    }
}
