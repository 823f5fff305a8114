{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "vigor.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  jobLabel: app.kubernetes.io/component
  selector:
    matchLabels:
      app.kubernetes.io/name: vigor
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  endpoints:
    - {port: http, interval: 15s}
{{- end }}
