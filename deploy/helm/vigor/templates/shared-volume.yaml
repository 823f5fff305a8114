{{- if not .Values.sharedVolume.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "vigor.metadata" (list . "shared") | nindent 2 }}
  # It holds the checkpoints and the trained model, so it outlives the release.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.sharedVolume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.sharedVolume.size }}}
{{- end }}
