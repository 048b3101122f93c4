//! The reasons for refusing a call.

use http::HeaderValue;
use raincheck_wire::refusal::SHUTTING_DOWN;
use tonic::Code;

macro_rules! reasons {
    ($($variant:ident = $name:expr, $message:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum RefusalReason {
            $($variant,)*
        }

        impl RefusalReason {
            pub(crate) const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// The value of `raincheck-refused`.
            pub(crate) fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            pub(crate) fn message(self) -> &'static str {
                [$($message),*][self as usize]
            }

            /// The name and a `grpc-message` that needs no escaping. Both are constants, so that a
            /// refusal is cheap and HPACK sends each only once.
            pub(crate) fn header_values(self) -> [HeaderValue; 2] {
                match self {
                    $(Self::$variant => const { [HeaderValue::from_static($name), HeaderValue::from_static($message)] },)*
                }
            }
        }
    };
}

reasons! {
    QueueFull = "queue-full", "overloaded: the call queue is full";
    QueueDelay = "queue-delay", "overloaded: the call would wait too long for a handler";
    SocketDelay = "socket-delay", "overloaded: the call waited too long to be read";
    Backlog = "backlog", "overloaded: this method has more calls than it can end in time";
    InFlight = "in-flight", "overloaded: too many calls in flight";
    LongLived = "long-lived", "overloaded: too many streams and long polls";
    BufferedBytes = "buffered-bytes", "overloaded: too many bytes buffered";
    UnreadReplies = "unread-replies", "too many replies on this connection are unread";
    Quota = "quota", "the caller is over its quota";
    ShuttingDown = SHUTTING_DOWN, "the server is shutting down";
}

impl RefusalReason {
    pub(crate) fn is_overload(self) -> bool {
        !matches!(self, Self::ShuttingDown | Self::UnreadReplies | Self::Quota)
    }

    /// Whether the handler pool is the bottleneck, rather than a backend or another limit.
    pub(crate) fn is_queueing(self) -> bool {
        matches!(self, Self::QueueFull | Self::QueueDelay)
    }

    pub(crate) fn code(self) -> Code {
        if self == Self::Quota { Code::ResourceExhausted } else { Code::Unavailable }
    }
}
