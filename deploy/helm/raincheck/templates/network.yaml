apiVersion: v1
kind: Service
metadata: {{- include "raincheck.metadata" (list . "") | nindent 2 }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {{- include "raincheck.serverSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc, appProtocol: {{ ternary "tls" "grpc" .Values.tls.enabled }}}
---
# Resolves to every ready replica, for clients that balance their calls. It has one IP family, so
# that each replica has one address.
apiVersion: v1
kind: Service
metadata: {{- include "raincheck.metadata" (list . "-headless") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "raincheck.serverSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc}
    - {name: admin, port: 9464, targetPort: admin}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "raincheck.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "raincheck.serverSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}]
      from:
        - podSelector:
            matchLabels: {{- include "raincheck.releaseSelector" . | nindent 14 }}
        {{- range .Values.networkPolicy.clients }}
        - {{ toJson . }}
        {{- end }}
    {{- /* A rule with an empty `from` would allow all sources. */}}
    {{- with .Values.networkPolicy.monitoring }}
    - ports: [{port: admin}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
