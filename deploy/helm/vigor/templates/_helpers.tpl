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
{{- with $values.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- with $values.scheduling }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "vigor.extraEnv" -}}
{{- with (get (first .).Values (last .)).env }}{{ toYaml . }}{{ end }}
{{- end }}

{{/* The config's folder, and the user's own volumes. */}}
{{- define "vigor.commonMounts" -}}
{{- if (first .).Values.trainer.enabled -}}
- {name: config, mountPath: /srv/config, readOnly: true}
{{- end }}
{{- with (get (first .).Values (last .)).volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "vigor.volumes" -}}
{{- $root := first . -}}
- name: shared
  persistentVolumeClaim:
    claimName: {{ $root.Values.sharedVolume.existingClaim | default (include "vigor.name" (list $root "shared")) }}
{{- if ne (last .) "trainer" }}
- {name: launch, emptyDir: {}}
{{- end }}
{{- if $root.Values.trainer.enabled }}
- name: config
  configMap: {name: {{ include "vigor.name" (list $root "trainer") }}}
{{- end }}
{{- with (get $root.Values (last .)).volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes whether the root file system is read-only. */}}
{{- define "vigor.confined" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: {{ . }}
{{- end }}

{{/* Takes (list RESOURCES GPUS). */}}
{{- define "vigor.gpuResources" -}}
{{ merge (deepCopy (first .)) (dict "limits" (dict "nvidia.com/gpu" (int (last .)))) | toYaml }}
{{- end }}

{{/* Takes (list ROOT VARIABLE KEY). */}}
{{- define "vigor.secretVariable" -}}
{{- $root := first . -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ $root.Values.secret.existing | default (include "vigor.name" (list $root "secret")) }}
      key: {{ last . }}
      optional: {{ has (last .) (list "hf-token" "judge-api-key") }}
{{- end }}

{{/* The rest take ROOT. */}}

{{- define "vigor.modelCache" -}}
- {name: HF_HOME, value: /srv/shared/huggingface}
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
    {{- if eq (last $component) "verifier" }}
    # A new run must not be graded by a pod that has the last run's reward functions.
    {{- include "vigor.configLabel" $component | nindent 4 }}
    {{- end }}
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
