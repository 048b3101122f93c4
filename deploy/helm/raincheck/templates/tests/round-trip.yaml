apiVersion: v1
kind: Pod
metadata:
  {{- include "raincheck.metadata" (list . "-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "raincheck.pod" . | nindent 2 }}
  restartPolicy: Never
  {{- range $step := list "put" "get" "delete" }}
  {{ get (dict "put" "initContainers:" "delete" "containers:") $step }}
    - name: {{ $step }}
      {{- include "raincheck.container" $ | nindent 6 }}
      command: {{ include "raincheck.cli" $ | splitList " " | toJson }}
      args: [--timeout=30s, {{ $step }}, helm-test/{{ include "raincheck.name" $ }}{{ if eq $step "put" }}, hello{{ end }}]
      volumeMounts: [{name: secrets, mountPath: /secrets, readOnly: true}]
  {{- end }}
  volumes: {{- include "raincheck.clientVolume" . | nindent 4 }}
