# More than 1 requires PostgreSQL.
replicas: 1

# Build it from deploy/Dockerfile, and push it to a registry that your nodes can reach.
image:
  repository: raincheck
  tag: ""  # Defaults to the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Setting `url` or `existingSecret` selects PostgreSQL instead of the embedded engine and its volume.
postgres:
  url: ""
  existingSecret: ""  # A Secret with the key `url`. A rotated password applies without a restart
  # A Secret with the key `ca.crt`: the database's CA certificate, or its self-signed certificate.
  # By default the database's certificate must chain to a public CA.
  caSecret: ""
  schema: ""  # The schema of the store's tables. Defaults to the connection's search_path

# The embedded engine's volume. It is retained on uninstall.
persistence:
  size: 10Gi
  storageClass: ""  # Defaults to the cluster's default class
  existingClaim: ""

auth:
  # A Secret with the key `token`, which grants all permissions. By default a token is generated,
  # and preserved across upgrades.
  existingSecret: ""
  # A Secret with the key `access.toml`: more principals, and the prefixes each may read and write.
  accessSecret: ""

tls:
  # Disabling TLS requires `allowPlaintext`.
  enabled: true
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`, as cert-manager writes them, valid for
  # NAME.NAMESPACE.svc and NAME-headless.NAMESPACE.svc. By default a ten-year certificate is generated.
  existingSecret: ""

# Permits tokens without TLS, for a service mesh that encrypts connections.
allowPlaintext: false

# `io-threads` is derived from the CPU limit, or else from the node's core count. The limits on
# buffered bytes, calls and connections are derived from the memory limit.
resources:
  requests: {cpu: 500m, memory: 1Gi}
  limits: {memory: 1Gi}

# Any flag of `raincheck-store --help`, without its dashes. These override what the chart derives.
# Changing a limit, a quota or the log level restarts no pod.
settings: {}
#  quota: ["rate=1000/s"]
#  slow-call: 250ms

# Standard gRPC clients discover new replicas only when they reconnect.
maxConnectionAge: 30s

drain:
  # How long a terminating replica keeps serving while its endpoint is removed. With the embedded
  # engine there is no other replica, so the delay is 0.
  delaySeconds: 5
  # How long in-flight calls may then run. The pod's grace period is the sum, plus 10 s for flushing.
  graceSeconds: 10

service:
  port: 50051

networkPolicy:
  enabled: true
  # Peers that may call the store, besides the chart's jobs. By default, all pods in its namespace.
  clients:
    - podSelector: {}
  # Peers that may reach the admin port, which is unauthenticated.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# `disruptionBudget` and `autoscaling` apply only with PostgreSQL.
disruptionBudget:
  maxUnavailable: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  cpuPercent: 70

otlp:
  endpoint: ""  # Such as http://collector.monitoring:4317
  protocol: grpc
  sampleRatio: 0.01  # Applies to calls without a parent's sampling decision
  metrics: true

# `serviceMonitor` and `alerts` require the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}

backup:
  enabled: false
  schedule: "17 3 * * *"
  # Older backups are deleted after each successful backup. 0 disables deletion.
  keepDays: 14
  pruneImage: docker.io/library/busybox:1.37
  # The volume is retained on uninstall.
  persistence:
    size: 50Gi
    storageClass: ""
    existingClaim: ""

# While this names a file on the backup volume, no server runs, and a Job restores the file into
# the store, which must be empty.
restore:
  file: ""

# A Job that runs raincheck-load after each install or upgrade at which this is enabled.
loadTest:
  enabled: false
  pods: 1
  # Each pod's arguments. The chart adds the address, the token and the CA certificate.
  args:
    - --call=raincheck.store.v1.StoreService/Increment
    - '--data={"key": "load-test/counter", "delta": 1}'
    - --rate=1000
    - --duration=30s
  resources:
    requests: {cpu: 500m, memory: 128Mi}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
