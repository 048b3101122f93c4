{{- if .Values.restore.file }}
apiVersion: batch/v1
kind: Job
metadata: {{- include "raincheck.metadata" (list . (printf "-restore-%d" .Release.Revision)) | nindent 2 }}
spec:
  backoffLimit: 0
  template:
    {{- include "raincheck.jobPod" (list . "restore") | nindent 4 }}
      containers:
        - name: restore
          {{- include "raincheck.container" . | nindent 10 }}
          args: [restore, {{ printf "/backups/%s" .Values.restore.file | quote }}]
          env: {{- include "raincheck.storageEnv" . | nindent 12 }}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: backups, mountPath: /backups, readOnly: true}
            {{- include "raincheck.storageMounts" . | nindent 12 }}
      volumes:
        - {name: backups, persistentVolumeClaim: {claimName: {{ include "raincheck.backupClaim" . }}}}
        {{- include "raincheck.storageVolumes" . | nindent 8 }}
{{- end }}
