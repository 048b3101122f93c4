# From the repository root:
#
#     docker build -f deploy/Dockerfile -t raincheck:0.1.0 .
#
# With `--build-context binaries=DIR`, nothing is pulled or compiled. DIR must contain static
# binaries in bin/, and the trusted CA certificates in ca-certificates.crt.

FROM docker.io/library/rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
# With --target, RUSTFLAGS does not apply to procedural macros, which cannot be linked statically.
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    target="$(rustc --print host-tuple)" \
    && RUSTFLAGS="-C target-feature=+crt-static" CARGO_PROFILE_RELEASE_STRIP=debuginfo \
       cargo build --release --locked --target "$target" \
       --bin raincheck-store --bin raincheck-cli --bin raincheck-load \
    && install -D -t /out/bin target/"$target"/release/raincheck-store \
       target/"$target"/release/raincheck-cli target/"$target"/release/raincheck-load \
    && cp /etc/ssl/certs/ca-certificates.crt /out

FROM scratch AS binaries
COPY --from=build /out /

FROM scratch
LABEL org.opencontainers.image.title="Raincheck" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=binaries /bin /usr/local/bin
COPY --from=binaries /ca-certificates.crt /etc/ssl/certs/
USER 65532:65532
# WORKDIR creates /data owned by USER, and a new volume mounted there inherits that owner.
WORKDIR /data
ENV PATH=/usr/local/bin
EXPOSE 50051
ENTRYPOINT ["raincheck-store"]
CMD ["--listen", "[::]:50051"]
