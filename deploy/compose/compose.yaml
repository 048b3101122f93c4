# A demo deployment, on loopback and without authentication:
#
#     docker compose -f deploy/compose/compose.yaml up --build
#
# The store is at localhost:50051, its status page at :9464, Jaeger at :16686, Prometheus at :9090.
name: raincheck

services:
  store:
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: ["--listen=0.0.0.0:50051", "--admin=0.0.0.0:9464", "--allow-anonymous"]
    environment:
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4317
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9464:9464"]
    volumes: ["data:/data"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 20s

  jaeger:
    # The default configuration receives OTLP and retains 100,000 traces in memory.
    image: docker.io/jaegertracing/jaeger:2.23.0
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:4317:4317"]

  prometheus:
    image: docker.io/prom/prometheus:v3.17.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/raincheck/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

volumes:
  data:
