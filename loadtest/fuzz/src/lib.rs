//! Fuzz targets: the properties that must hold for any input to each of Raincheck's parsers.
//!
//! `cargo test` runs seeded mutations of each target's examples, and `fuzz.sh` runs libFuzzer.

mod connection;
mod http2;
mod parsers;

use raincheck_loadtest::fuzz as load;
use raincheck_proto::store::FILE_DESCRIPTOR_SET;

/// A fuzz target: one parser, or a group of related parsers.
pub struct Target {
    /// The name that selects the target in `fuzz.sh`.
    pub name: &'static str,
    /// Checks one input. Panics only on a bug.
    pub check: fn(&[u8]),
    /// Valid inputs that seed the corpus.
    pub examples: fn() -> Vec<Vec<u8>>,
}

macro_rules! examples {
    ($($text:expr),* $(,)?) => { || vec![$($text.into()),*] };
}

/// All fuzz targets.
pub const TARGETS: &[Target] = &[
    Target {
        name: "connection",
        check: connection::check_connection,
        examples: connection::examples,
    },
    Target { name: "http2", check: http2::check_endpoint, examples: http2::examples },
    Target {
        name: "header",
        check: parsers::check_header,
        examples: examples![
            "99999999H",
            "5m",
            "14",
            "caf%C3%A9",
            "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
        ],
    },
    Target {
        name: "response",
        check: parsers::check_response,
        examples: examples![
            "200\ngrpc-status:3\ngrpc-message:caf%C3%A9\ngrpc-status-details-bin:CAMSAQ==",
            "200\ngrpc-status:14\nraincheck-refused:queue-full\ngrpc-retry-pushback-ms:25",
            "200\ncontent-type:application/grpc+proto",
            "503\ncontent-type:text/html"
        ],
    },
    Target {
        name: "framing",
        check: parsers::check_framing,
        examples: examples!["\x03\0\0\0\0\x02hi\0\0\0\0\0\x01\0\0\0\x01!"],
    },
    Target {
        name: "target",
        check: parsers::check_target,
        examples: examples![
            "localhost:1",
            "[::1]:50051",
            "https://a.test",
            "dns:///a.test:1",
            "unix:///a/b"
        ],
    },
    Target {
        name: "quota",
        check: parsers::check_quota,
        examples: examples![
            "rate=100/s,burst=20,method=a.B/C,caller=ann",
            "rate=5000/10m,kind=sliding-window",
            "rate=1/day,kind=leaky-bucket"
        ],
    },
    Target {
        name: "service-config",
        check: parsers::check_service_config,
        examples: examples![
            raincheck_client::store::SERVICE_CONFIG,
            r#"{"methodConfig": [{"name": [{}], "timeout": "1.5s", "maxRequestMessageBytes": 9, "hedgingPolicy": {"maxAttempts": 3, "hedgingDelay": "0.01s", "nonFatalStatusCodes": [14]}}]}"#,
        ],
    },
    Target {
        name: "settings",
        check: |input| parsers::check_as_file(input, raincheck_host::fuzz::settings),
        examples: examples![
            "queue = 9\nhandlers = 'auto'\nmax_buffered_bytes = '1 MiB'\ndrain-grace = '1m 5s'\nlog-level = 'info,h2=warn'\n\
             allow-anonymous = true\ncaller-metadata = 'from'\n[[quota]]\nrate = '9/s'\nburst = 2"
        ],
    },
    Target {
        name: "access",
        check: |input| parsers::check_as_file(input, raincheck_host::fuzz::principals),
        examples: examples![
            "[principals.a]\ntoken = ['0123456789abcdef0123']\nread = ''\n[principals.b]\ncertificate = 'b.test'\nwrite = ['b/']"
        ],
    },
    Target {
        name: "otlp",
        check: raincheck_telemetry::fuzz::variables,
        examples: examples![
            "OTEL_EXPORTER_OTLP_ENDPOINT=http://a:4318/v1\nOTEL_TRACES_EXPORTER=otlp",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=a:1\nOTEL_EXPORTER_OTLP_PROTOCOL=grpc\nOTEL_SDK_DISABLED=no"
        ],
    },
    Target {
        name: "database-url",
        check: raincheck_store::fuzz::database_url,
        examples: examples![
            "ann:p%40s?s@a.test:5432,[::1]/db?connect_timeout=3&application_name=a",
            "a.test/db?user=ann&options=-c%20a%3D1",
            "/db?host=/run/postgresql&sslmode=verify-full&sslrootcert=%2Fa"
        ],
    },
    Target {
        name: "stored",
        check: raincheck_store::fuzz::stored,
        examples: examples![
            "\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x09value",
            "\x2a\x06\x08\x01\x10\x02\x18\x03"
        ],
    },
    Target { name: "backup", check: parsers::check_backup, examples: parsers::backup_examples },
    Target {
        name: "load-flags",
        check: load::flags,
        examples: examples![
            "--stages=0..9:1s,5:2s\n--arrivals=burst:3\n--warmup=1s\n-Ha: {{uuid}}",
            "--concurrency-schedule=line\n--concurrency-start=8\n--concurrency-step=-1\n--concurrency-end=1\n--total=9",
            "p99.9<5ms\nerrors<=0.1%\ngoodput>10",
        ],
    },
    Target {
        name: "load-requests",
        check: load::requests,
        examples: examples![
            include_str!("../../tests/protos/mapping.json"),
            include_str!("../../tests/protos/mapping.template")
        ],
    },
    Target {
        name: "load-scenario",
        check: load::scenario,
        examples: examples![
            "[[calls]]\ncall = 'test.Shapes/Chat'\nweight = 9\ndata = { text = 'u-{{zipf 100 1.1}}' }\nstream-interval = '1ms'\n\
             [[calls]]\ncall = 'test.Shapes/Unary'\nname = 'b'\ndata-file = 'f'\nmetadata = { a-bin = '{{randomBytes 3}}' }"
        ],
    },
    Target {
        name: "load-descriptors",
        check: load::descriptors,
        examples: examples![FILE_DESCRIPTOR_SET],
    },
    Target {
        name: "load-report",
        check: load::report,
        examples: examples![include_str!("../report.json")],
    },
    Target {
        name: "load-replies",
        check: load::responses,
        examples: parsers::reflection_response_examples,
    },
];
