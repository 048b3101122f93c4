{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "raincheck.metadata" (list . "") | nindent 2 }}
    {{- range $name, $value := .Values.serviceMonitor.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "raincheck.releaseSelector" . | nindent 6 }}
  endpoints:
    - {port: admin, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "raincheck.metadata" (list . "") | nindent 2 }}
    {{- range $name, $value := .Values.alerts.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  {{- /* The operator names a scrape job after its Service. */}}
  {{- $release := printf `namespace="%s", job="%s-headless"` .Release.Namespace (include "raincheck.name" .) }}
  {{- .Files.Get "files/alerts.yaml" | replace `job=~".*raincheck.*"` $release | fromYaml | toYaml | nindent 2 }}
{{- end }}
