{{- $volumes := dict }}
{{- if not (include "raincheck.postgresSecret" .) }}{{ $_ := set $volumes "-data" .Values.persistence }}{{ end }}
{{- if .Values.backup.enabled }}{{ $_ := set $volumes "-backups" .Values.backup.persistence }}{{ end }}
{{- range $suffix, $volume := $volumes }}
{{- if not $volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "raincheck.metadata" (list $ $suffix) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote $volume.size }}}}
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
