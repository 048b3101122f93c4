{{- define "raincheck.bindBackupsPod" -}}
{{ include "raincheck.jobPod" (list . "bind-backups") }}
  containers:
    - name: bind
      {{- include "raincheck.container" . | nindent 6 }}
      args: [--version]
      resources: {requests: {cpu: 10m, memory: 16Mi}}
      volumeMounts: [{name: backups, mountPath: /backups}]
  volumes:
    - {name: backups, persistentVolumeClaim: {claimName: {{ include "raincheck.backupClaim" . }}}}
{{- end }}

{{- if and .Values.backup.enabled (not .Values.backup.persistence.existingClaim) }}
{{- $pod := include "raincheck.bindBackupsPod" . }}
# A WaitForFirstConsumer storage class binds a claim only once a pod mounts it, and `helm --wait`
# waits for the binding. A Job's template is immutable, so its checksum is part of the name.
apiVersion: batch/v1
kind: Job
metadata: {{- include "raincheck.metadata" (list . (printf "-bind-%s" (sha256sum $pod | trunc 8))) | nindent 2 }}
spec:
  template: {{- $pod | nindent 4 }}
{{- end }}
