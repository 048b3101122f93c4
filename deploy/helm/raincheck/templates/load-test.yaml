{{- if .Values.loadTest.enabled }}
apiVersion: batch/v1
kind: Job
metadata: {{- include "raincheck.metadata" (list . (printf "-load-%d" .Release.Revision)) | nindent 2 }}
spec:
  completions: {{ .Values.loadTest.pods }}
  parallelism: {{ .Values.loadTest.pods }}
  backoffLimit: 0
  template:
    {{- include "raincheck.jobPod" (list . "load-test") | nindent 4 }}
      initContainers:
        - name: wait-for-store
          {{- include "raincheck.container" . | nindent 10 }}
          command: {{ include "raincheck.cli" . | splitList " " | toJson }}
          args: [--timeout=5m, list, --keys-only, --limit=1, load-test/]
          volumeMounts: [{name: secrets, mountPath: /secrets, readOnly: true}]
      containers:
        - name: load
          {{- include "raincheck.container" . | nindent 10 }}
          {{- $target := printf "%s:%d" (include "raincheck.headlessHost" .) (int .Values.service.port) }}
          command: {{ printf "raincheck-load %s %s" $target (include "raincheck.clientFlags" .) | splitList " " | toJson }}
          args: {{ toJson .Values.loadTest.args }}
          resources: {{ toJson .Values.loadTest.resources }}
          volumeMounts: [{name: secrets, mountPath: /secrets, readOnly: true}]
      volumes: {{- include "raincheck.clientVolume" . | nindent 8 }}
{{- end }}
