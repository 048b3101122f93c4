{{- if .Values.backup.enabled }}
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "raincheck.metadata" (list . "-backup") | nindent 2 }}
spec:
  schedule: {{ quote .Values.backup.schedule }}
  suspend: {{ not (empty .Values.restore.file) }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      # With concurrencyPolicy Forbid, a hung job would block every later backup.
      activeDeadlineSeconds: 21600
      template:
        {{- include "raincheck.jobPod" (list . "backup") | nindent 8 }}
          {{ if .Values.backup.keepDays }}initContainers{{ else }}containers{{ end }}:
            - name: export
              {{- include "raincheck.container" . | nindent 14 }}
              command: {{ include "raincheck.cli" . | splitList " " | toJson }}
              args: [--timeout=1m, export, /backups/$(JOB_NAME).backup]
              env:
                - name: JOB_NAME
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
              resources: {requests: {cpu: 100m, memory: 64Mi}}
              volumeMounts:
                - {name: secrets, mountPath: /secrets, readOnly: true}
                - {name: backups, mountPath: /backups}
          {{- with .Values.backup.keepDays }}
          containers:
            - name: prune
              image: {{ quote $.Values.backup.pruneImage }}
              {{- include "raincheck.containerSecurity" $ | nindent 14 }}
              command: [sh, -ec]
              args:
                - |
                  cd /backups
                  find . -maxdepth 1 -name '{{ include "raincheck.name" $ }}-backup-[0-9]*.backup' -mmin +{{ mul . 1440 }} -exec rm {} +
                  ls -l
              resources: {requests: {cpu: 10m, memory: 16Mi}}
              volumeMounts:
                - {name: backups, mountPath: /backups}
          {{- end }}
          volumes:
            {{- include "raincheck.clientVolume" . | nindent 12 }}
            - {name: backups, persistentVolumeClaim: {claimName: {{ include "raincheck.backupClaim" . }}}}
{{- end }}
