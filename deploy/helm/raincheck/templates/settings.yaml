apiVersion: v1
kind: ConfigMap
metadata: {{- include "raincheck.metadata" (list . "") | nindent 2 }}
data:
  raincheck.toml: |
    {{- range $name, $value := include "raincheck.settings" . | fromJson }}
    {{ $name }} = {{ toJson $value }}
    {{- end }}
