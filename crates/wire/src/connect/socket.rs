use std::{io, net::SocketAddr, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
    task::JoinSet,
    time::timeout,
};

use super::target::Address;

/// Equal to TCP's initial SYN retransmission timeout.
const INITIAL_REDIAL_INTERVAL: Duration = Duration::from_secs(1);

/// A TCP or Unix socket, with or without TLS. Batched I/O amortizes the dynamic dispatch.
pub(super) type Socket = Box<dyn Io>;

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Also returns the TCP peer's address, which differs from `address` if that is `0.0.0.0` or `::`.
pub(super) async fn dial(
    address: &Address,
    ack_timeout: Option<Duration>,
) -> io::Result<(Socket, Option<SocketAddr>)> {
    Ok(match *address {
        Address::Tcp(address) => {
            let socket =
                dial_repeatedly(INITIAL_REDIAL_INTERVAL, || TcpStream::connect(address)).await?;
            configure_socket(&socket, ack_timeout)?;
            let peer_address = socket.peer_addr()?;
            (Box::new(socket), Some(peer_address))
        }
        Address::Unix(ref path) => (Box::new(UnixStream::connect(path).await?), None),
    })
}

/// Starts another `dial` at doubling intervals, and returns the first result.
///
/// TCP retransmits a SYN from the same port, which a NAT keeps routing to the same failed server. A
/// new socket is routed independently. Earlier attempts continue, since the path may only be slow.
async fn dial_repeatedly<T: Send + 'static, F: Future<Output = io::Result<T>> + Send + 'static>(
    mut interval: Duration,
    mut dial: impl FnMut() -> F,
) -> io::Result<T> {
    let mut dials = JoinSet::new();
    loop {
        dials.spawn(dial());
        if let Ok(Some(result)) = timeout(interval, dials.join_next()).await {
            return result?;
        }
        interval *= 2;
    }
}

fn configure_socket(socket: &TcpStream, ack_timeout: Option<Duration>) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if let Some(limit) = ack_timeout {
        let max_timeout = Duration::from_millis(i32::MAX as u64);
        socket2::SockRef::from(socket).set_tcp_user_timeout(Some(limit.min(max_timeout)))?;
    }
    #[cfg(not(target_os = "linux"))]
    let _ = ack_timeout;
    socket.set_nodelay(true)
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::{Instant, sleep};

    use super::*;

    const INTERVAL: Duration = Duration::from_millis(10);

    /// Returns the number of the first dial to complete. Only `successful_dial` does, after
    /// `delay`.
    async fn find_winning_dial(successful_dial: u32, delay: Duration) -> u32 {
        let mut dials = 0;
        let connect = dial_repeatedly(INTERVAL, || {
            dials += 1;
            async move {
                if dials == successful_dial {
                    sleep(delay).await
                } else {
                    pending().await
                }
                Ok(dials)
            }
        });
        timeout(Duration::from_secs(60), connect).await.unwrap().unwrap()
    }

    #[tokio::test]
    async fn redial_backs_off_and_keeps_earlier_attempts() {
        let started_at = Instant::now();
        assert_eq!(find_winning_dial(4, Duration::ZERO).await, 4);
        assert!(started_at.elapsed() >= INTERVAL * (1 + 2 + 4));
        assert_eq!(find_winning_dial(1, INTERVAL * 5).await, 1);
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn ack_timeout_sets_tcp_user_timeout() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let limit = Some(Duration::from_secs(20));
        configure_socket(&socket, Some(Duration::MAX))
            .and_then(|()| configure_socket(&socket, limit))
            .unwrap();
        assert_eq!(socket2::SockRef::from(&socket).tcp_user_timeout().unwrap(), limit);
    }
}
