{{/* The templates below take (list ROOT COMPONENT), unless they say otherwise. */}}

{{- define "vigor.name" -}}
{{ (first .).Release.Name | trunc 36 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "vigor.selector" -}}
app.kubernetes.io/name: vigor
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "vigor.metadata" -}}
name: {{ include "vigor.name" . }}
labels: {{- include "vigor.selector" . | nindent 2 }}
{{- end }}

{{- define "vigor.image" -}}
{{- $root := first . -}}
{{ $root.Values.image.prefix }}vigor-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}

{{/* The part of a pod's spec that every component has. */}}
{{- define "vigor.pod" -}}
{{- $values := get (first .).Values (last .) -}}
# With service links, a Service named vigor would set VIGOR_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  {{- if not $values.runAsRoot }}
  runAsNonRoot: true
  runAsUser: 10001
  {{- end }}
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $values.scheduling }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes whether the root file system is read-only. */}}
{{- define "vigor.confined" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: {{ . }}
{{- end }}

{{/* Takes a component's values, and adds its GPUs to its resources. */}}
{{- define "vigor.gpuResources" -}}
{{ merge (deepCopy .resources) (dict "limits" (dict "nvidia.com/gpu" .gpus)) | toYaml }}
{{- end }}

{{/* Takes (list ROOT VARIABLE KEY). */}}
{{- define "vigor.secretVariable" -}}
{{- $root := first . -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ $root.Values.secret.existing | default (include "vigor.name" (list $root "secret")) }}
      key: {{ last . }}
      optional: {{ eq (last .) "hf-token" }}
{{- end }}

{{/* The rest take ROOT. */}}

{{- define "vigor.sharedVolume" -}}
- name: shared
  persistentVolumeClaim:
    claimName: {{ .Values.sharedVolume.existingClaim | default (include "vigor.name" (list . "shared")) }}
{{- end }}

{{- define "vigor.modelCache" -}}
- {name: HF_HOME, value: /srv/shared/huggingface}
{{- end }}

{{- define "vigor.model" -}}
{{- if .Values.trainer.enabled -}}
{{ fromToml .Values.trainer.config | dig "model" "name" "" | required "trainer.config must be TOML with [model] name" }}
{{- else -}}
{{ .Values.engine.model }}
{{- end -}}
{{- end }}

{{- define "vigor.bundlesRedis" -}}
{{ if and .Values.redis.bundled (not .Values.redis.externalUrl) }}true{{ end }}
{{- end }}

{{/* A stateless component's Service, autoscaler and disruption budget. Takes (list ROOT COMPONENT PORT). */}}
{{- define "vigor.scaledService" -}}
{{- $component := initial . -}}
{{- $scaling := (get (first .).Values (last $component)).autoscaling -}}
apiVersion: v1
kind: Service
metadata: {{- include "vigor.metadata" $component | nindent 2 }}
spec:
  selector: {{- include "vigor.selector" $component | nindent 4 }}
  ports:
    - {name: http, port: {{ last . }}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "vigor.metadata" $component | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "vigor.name" $component }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ max $scaling.minReplicas $scaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $scaling.cpuPercent }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "vigor.metadata" $component | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "vigor.selector" $component | nindent 6 }}
{{- end }}
