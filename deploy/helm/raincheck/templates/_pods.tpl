{{/* Fields common to every pod spec. Service links would set RAINCHECK_* variables, which the binaries read as settings. */}}
{{- define "raincheck.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list of the root context and the job's component label. */}}
{{- define "raincheck.jobPod" -}}
metadata:
  labels:
    {{- include "raincheck.releaseSelector" (first .) | nindent 4 }}
    app.kubernetes.io/component: {{ last . }}
spec:
  {{- include "raincheck.pod" (first .) | nindent 2 }}
  restartPolicy: Never
{{- end }}

{{- define "raincheck.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "raincheck.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "raincheck.containerSecurity" . }}
{{- end }}

{{/* A client's volume: the token and the CA certificate, without the server's private key. */}}
{{- define "raincheck.clientVolume" -}}
- name: secrets
  projected:
    defaultMode: 0440
    sources:
      - secret: {name: {{ include "raincheck.tokenSecret" . }}, items: [{key: token, path: token}]}
      {{- if .Values.tls.enabled }}
      - secret: {name: {{ include "raincheck.tlsSecret" . }}, items: [{key: ca.crt, path: ca.crt}]}
      {{- end }}
{{- end }}

{{- define "raincheck.clientFlags" -}}
--token-file=/secrets/token{{ if .Values.tls.enabled }} --cacert=/secrets/ca.crt{{ else }} --allow-plaintext{{ end }}
{{- end }}

{{- define "raincheck.cli" -}}
raincheck-cli --server={{ include "raincheck.host" . }}:{{ .Values.service.port }} {{ include "raincheck.clientFlags" . }}
{{- end }}

{{/* Selects the storage. The URL is in a file, because an environment variable is not updated when its Secret rotates. */}}
{{- define "raincheck.storageEnv" -}}
{{- if include "raincheck.postgresSecret" . -}}
- {name: RAINCHECK_POSTGRES_FILE, value: /postgres/url}
{{- with .Values.postgres.schema }}
- {name: RAINCHECK_POSTGRES_SCHEMA, value: {{ quote . }}}
{{- end }}
{{- if .Values.postgres.caSecret }}
- {name: PGSSLROOTCERT, value: /postgres/ca.crt}
{{- end }}
{{- else -}}
- {name: RAINCHECK_DATA_DIR, value: /data/store}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "raincheck.storageMounts" -}}
{{- if include "raincheck.postgresSecret" . -}}
- {name: postgres-connection, mountPath: /postgres, readOnly: true}
{{- else -}}
- {name: data, mountPath: /data}
{{- end }}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "raincheck.storageVolumes" -}}
{{- if include "raincheck.postgresSecret" . -}}
- name: postgres-connection
  projected:
    defaultMode: 0440
    sources:
      - secret: {name: {{ include "raincheck.postgresSecret" . }}, items: [{key: url, path: url}]}
      {{- with .Values.postgres.caSecret }}
      - secret: {name: {{ . }}, items: [{key: ca.crt, path: ca.crt}]}
      {{- end }}
{{- else -}}
- {name: data, persistentVolumeClaim: {claimName: {{ include "raincheck.dataClaim" . }}}}
{{- end }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
