{{- define "raincheck.drainDelaySeconds" -}}
{{ if include "raincheck.postgresSecret" . }}{{ .Values.drain.delaySeconds }}{{ else }}0{{ end }}
{{- end }}

{{/* The server's settings as JSON: the derived settings, overridden by .Values.settings. */}}
{{- define "raincheck.settings" -}}
{{- $settings := dict "listen" (printf "[::]:%d" (int .Values.service.port)) "admin" "[::]:9464" "log-format" "json" "token-file" "/secrets/token" }}
{{- $_ := set $settings "drain-delay" (printf "%ss" (include "raincheck.drainDelaySeconds" .)) }}
{{- $_ = set $settings "drain-grace" (printf "%ds" (int .Values.drain.graceSeconds)) }}
{{- if .Values.tls.enabled }}
  {{- $_ = merge $settings (dict "tls-cert" "/secrets/tls.crt" "tls-key" "/secrets/tls.key") }}
{{- else }}
  {{- $_ = set $settings "allow-plaintext" .Values.allowPlaintext }}
{{- end }}
{{- if .Values.auth.accessSecret }}
  {{- $_ = set $settings "access" "/secrets/access.toml" }}
{{- end }}
{{- if and .Values.maxConnectionAge (include "raincheck.postgresSecret" .) }}
  {{- $_ = set $settings "max-connection-age" .Values.maxConnectionAge }}
{{- end }}
{{- $limits := (.Values.resources).limits | default dict }}
{{- with $limits.cpu }}
  {{- $cores := divf (trimSuffix "m" (toString .)) (ternary 1000 1 (hasSuffix "m" (toString .))) }}
  {{- $_ = set $settings "io-threads" (ceil $cores | int) }}
{{- end }}
{{- with $limits.memory }}
  {{- $unit := get (dict "M" 1000000 "Mi" 1048576 "G" 1000000000 "Gi" 1073741824) (regexFind "[MG]i?" .) }}
  {{- $bytes := mulf (regexFind "[0-9.]+" .) $unit | int64 }}
  {{- /* Of the memory limit, a quarter is for messages, a quarter for calls at 4 KiB and connections at 32 KiB, and half for the engine. */}}
  {{- $_ = set $settings "max-buffered-bytes" (printf "%d B" (div $bytes 4)) }}
  {{- $_ = set $settings "max-in-flight" (div $bytes (mul 16 4096)) }}
  {{- $_ = set $settings "max-long-lived" (div $bytes (mul 16 4096)) }}
  {{- $_ = set $settings "max-connections" (div $bytes (mul 8 32768)) }}
{{- end }}
{{- toJson (mergeOverwrite $settings (.Values.settings | default dict)) }}
{{- end }}

{{/* Changes when pods must be replaced. It excludes the settings that a server reloads. */}}
{{- define "raincheck.restartChecksum" -}}
{{- $restartSettings := omit (include "raincheck.settings" . | fromJson) "queue" "max-in-flight" "max-long-lived" "max-connections" "max-buffered-bytes" "default-timeout" "quota" "log-level" }}
{{- list $restartSettings .Values.postgres.url | toJson | sha256sum }}
{{- end }}
