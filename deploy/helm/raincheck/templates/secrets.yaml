{{- if not .Values.auth.existingSecret }}
{{- $existingSecret := lookup "v1" "Secret" .Release.Namespace (include "raincheck.tokenSecret" .) }}
apiVersion: v1
kind: Secret
metadata: {{- include "raincheck.metadata" (list . "-token") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 43 | b64enc) $existingSecret }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "raincheck.metadata" (list . "-tls") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- with lookup "v1" "Secret" .Release.Namespace (include "raincheck.tlsSecret" .) }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $dnsNames := list "localhost" }}
  {{- range list (include "raincheck.host" .) (include "raincheck.headlessHost" .) }}
    {{- $dnsNames = concat $dnsNames (list (splitList "." . | first) (trimSuffix ".svc" .) . (printf "%s.cluster.local" .)) }}
  {{- end }}
  {{- /* The CA's private key is discarded, so the CA can vouch only for this certificate. */}}
  {{- $ca := genCA (printf "%s authority" (include "raincheck.name" .)) 3650 }}
  {{- $server := genSignedCert (include "raincheck.name" .) (list "127.0.0.1" "::1") $dnsNames 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $server.Cert }}
  tls.key: {{ b64enc $server.Key }}
  {{- end }}
{{- end }}
{{- with .Values.postgres.url }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "raincheck.metadata" (list $ "-postgres") | nindent 2 }}
data:
  url: {{ b64enc . }}
{{- end }}
