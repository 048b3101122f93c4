{{/* Truncated so that the CronJob's name stays within its limit of 52 characters. */}}
{{- define "raincheck.name" -}}
{{- ternary .Release.Name (printf "%s-raincheck" .Release.Name) (contains "raincheck" .Release.Name) | trunc 44 | trimSuffix "-" -}}
{{- end }}

{{- define "raincheck.host" -}}
{{ include "raincheck.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "raincheck.headlessHost" -}}
{{ include "raincheck.name" . }}-headless.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "raincheck.tokenSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-token" (include "raincheck.name" .)) }}
{{- end }}

{{- define "raincheck.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "raincheck.name" .)) }}
{{- end }}

{{/* Empty with the embedded engine. */}}
{{- define "raincheck.postgresSecret" -}}
{{ .Values.postgres.existingSecret | default (and .Values.postgres.url (printf "%s-postgres" (include "raincheck.name" .))) }}
{{- end }}

{{- define "raincheck.dataClaim" -}}
{{ .Values.persistence.existingClaim | default (printf "%s-data" (include "raincheck.name" .)) }}
{{- end }}

{{- define "raincheck.backupClaim" -}}
{{ .Values.backup.persistence.existingClaim | default (printf "%s-backups" (include "raincheck.name" .)) }}
{{- end }}

{{- define "raincheck.releaseSelector" -}}
app.kubernetes.io/name: raincheck
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "raincheck.serverSelector" -}}
{{ include "raincheck.releaseSelector" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* Takes a list of the root context and a name suffix. */}}
{{- define "raincheck.metadata" -}}
{{- $ := first . -}}
name: {{ include "raincheck.name" $ }}{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "raincheck.releaseSelector" $ | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}
