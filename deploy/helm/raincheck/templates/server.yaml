{{- $hasPostgres := include "raincheck.postgresSecret" . }}
{{- if and (not $hasPostgres) (or (gt (int .Values.replicas) 1) .Values.autoscaling.enabled) }}
{{- fail "The embedded engine runs as one replica: each additional replica would have its own data, and clients would get inconsistent responses. For several replicas or autoscaling, set postgres.url or postgres.existingSecret." }}
{{- end }}
{{- if and .Values.postgres.url .Values.postgres.existingSecret }}
{{- fail "Set postgres.url or postgres.existingSecret, not both." }}
{{- end }}
{{- if not (or .Values.tls.enabled .Values.allowPlaintext) }}
{{- fail "With tls.enabled=false, tokens would be sent in plain text. If a service mesh encrypts connections, also set allowPlaintext=true." }}
{{- end }}
apiVersion: apps/v1
{{- /* A StatefulSet never starts a pod while its predecessor may still have the volume mounted. */}}
kind: {{ if $hasPostgres }}Deployment{{ else }}StatefulSet{{ end }}
metadata: {{- include "raincheck.metadata" (list . "") | nindent 2 }}
spec:
  {{- if .Values.restore.file }}
  replicas: 0
  {{- else if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if $hasPostgres }}
  minReadySeconds: 2
  strategy:
    # A migration of the schema may stop all old replicas simultaneously, so all new ones start together.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  {{- else }}
  serviceName: {{ include "raincheck.name" . }}-headless
  # Otherwise a pod that never became ready would block the rollback that fixes it.
  podManagementPolicy: Parallel
  {{- end }}
  selector:
    matchLabels: {{- include "raincheck.serverSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "raincheck.serverSelector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- merge (dict "checksum/settings" (include "raincheck.restartChecksum" .)) (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      {{- include "raincheck.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add (include "raincheck.drainDelaySeconds" .) .Values.drain.graceSeconds 10 }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      {{- if $hasPostgres }}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "raincheck.serverSelector" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      containers:
        - name: store
          {{- include "raincheck.container" . | nindent 10 }}
          args: [--config=/settings/raincheck.toml]
          env:
            {{- if .Values.otlp.endpoint }}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: service.instance.id=$(POD_NAME),k8s.pod.name=$(POD_NAME),k8s.namespace.name={{ .Release.Namespace }}
            - {name: OTEL_SERVICE_NAME, value: {{ include "raincheck.name" . }}}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote .Values.otlp.endpoint }}}
            - {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ .Values.otlp.protocol }}}
            - {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
            - {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote .Values.otlp.sampleRatio }}}
            - {name: OTEL_METRICS_EXPORTER, value: {{ ternary "otlp" "none" .Values.otlp.metrics }}}
            {{- end }}
            {{- include "raincheck.storageEnv" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: {{ .Values.service.port }}}
            - {name: admin, containerPort: 9464}
          # Replaying a large journal can take minutes.
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- if $hasPostgres }}
            - {name: exports, mountPath: /tmp}
            {{- end }}
            {{- include "raincheck.storageMounts" . | nindent 12 }}
      volumes:
        - {name: settings, configMap: {name: {{ include "raincheck.name" . }}}}
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              - secret: {name: {{ include "raincheck.tokenSecret" . }}, items: [{key: token, path: token}]}
              {{- if .Values.tls.enabled }}
              - secret: {name: {{ include "raincheck.tlsSecret" . }}}
              {{- end }}
              {{- with .Values.auth.accessSecret }}
              - secret: {name: {{ . }}}
              {{- end }}
        {{- if $hasPostgres }}
        # Exports are spooled here, so that a slow client does not keep a database snapshot open.
        - {name: exports, emptyDir: {}}
        {{- end }}
        {{- include "raincheck.storageVolumes" . | nindent 8 }}
