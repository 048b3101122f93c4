//! Builds the SDK's providers and their exporters from parsed settings.

use opentelemetry_otlp::{
    Compression, MetricExporter, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::{
    Resource,
    metrics::{PeriodicReader, SdkMeterProvider},
    trace::{BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracerProvider},
};
use raincheck_wire::trace::RootIdGenerator;
use tonic::metadata::MetadataMap;
use tower::BoxError;

use crate::{
    settings::{MetricSettings, TraceSettings},
    signal::{ExporterSettings, Protocol},
    transport::{HttpTransport, build_grpc_channel},
};

/// The builders of span and metric exporters share no trait for `with_http`, `with_tonic` or `build`.
macro_rules! build_exporter {
    ($builder:expr, $settings:expr) => {
        match ($settings).protocol {
            Protocol::Grpc => configure_grpc($builder.with_tonic(), $settings)?.build()?,
            Protocol::Http => configure_http($builder.with_http(), $settings)?.build()?,
        }
    };
}

pub(crate) fn build_tracer_provider(
    settings: &TraceSettings,
    resource: Resource,
) -> Result<SdkTracerProvider, BoxError> {
    let exporter = build_exporter!(SpanExporter::builder(), &settings.exporter);
    let batch_config = BatchConfigBuilder::default()
        .with_max_queue_size(settings.queue_size)
        .with_max_export_batch_size(settings.batch_size)
        .with_scheduled_delay(settings.schedule_delay);
    let processor = BatchSpanProcessor::builder(exporter).with_batch_config(batch_config.build());
    Ok(SdkTracerProvider::builder()
        .with_span_processor(processor.build())
        .with_id_generator(RootIdGenerator::default())
        .with_sampler(Sampler::ParentBased(Box::new(Sampler::AlwaysOn)))
        .with_resource(resource)
        .build())
}

pub(crate) fn build_meter_provider(
    settings: &MetricSettings,
    resource: Resource,
) -> Result<SdkMeterProvider, BoxError> {
    let builder = MetricExporter::builder().with_temporality(settings.temporality);
    let exporter = build_exporter!(builder, &settings.exporter);
    let reader = PeriodicReader::builder(exporter).with_interval(settings.interval).build();
    Ok(SdkMeterProvider::builder().with_reader(reader).with_resource(resource).build())
}

fn configure_grpc<B: WithExportConfig + WithTonicConfig>(
    builder: B,
    settings: &ExporterSettings,
) -> Result<B, BoxError> {
    let builder = builder
        .with_channel(build_grpc_channel(settings)?)
        .with_metadata(MetadataMap::from_headers(settings.headers.clone()))
        .with_timeout(settings.timeout);
    Ok(if settings.uses_gzip { builder.with_compression(Compression::Gzip) } else { builder })
}

fn configure_http<B: WithExportConfig + WithHttpConfig>(
    builder: B,
    settings: &ExporterSettings,
) -> Result<B, BoxError> {
    let builder = builder
        .with_http_client(HttpTransport::new(settings)?)
        .with_protocol(opentelemetry_otlp::Protocol::HttpBinary)
        .with_endpoint(&settings.endpoint)
        .with_timeout(settings.timeout);
    Ok(if settings.uses_gzip { builder.with_compression(Compression::Gzip) } else { builder })
}
