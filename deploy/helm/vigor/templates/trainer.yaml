{{- if .Values.trainer.enabled }}
{{- include "vigor.checkConfig" . }}
{{- $gpus := include "vigor.trainerGpus" . }}
{{- $metricsPort := include "vigor.setting" (list . "logging" "metrics_port") | default 8703 }}
{{- $trainer := list . "trainer" }}
{{- $name := include "vigor.name" $trainer }}
{{- /* A Job cannot be changed, so an upgrade that touches it starts another, which resumes. */}}
{{- $inputs := list .Values.trainer (include "vigor.overrides" .) (empty (include "vigor.engineReplicas" .)) .Values.image .Values.secret .Values.sharedVolume.existingClaim .Chart.Version .Chart.AppVersion }}
{{- $agent := ternary "" (include "vigor.agentName" .) (empty (include "vigor.hasAgent" .)) }}
{{- with $agent }}{{ $inputs = append $inputs . }}{{ end }}
{{- $job := printf "%s-%s" $name (toJson $inputs | sha256sum | trunc 8) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "vigor.metadata" $trainer | nindent 2 }}
data:
  train.toml: {{ quote .Values.trainer.config }}
  {{- range $file, $text := .Values.trainer.files }}
  {{ quote $file }}: {{ quote $text }}
  {{- end }}
---
# Headless, so that each node finds the first by its name.
apiVersion: v1
kind: Service
metadata: {{- include "vigor.metadata" $trainer | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "vigor.selector" $trainer | nindent 4 }}
  ports:
    - {name: http, port: {{ $metricsPort }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $job }}
  labels: {{- include "vigor.selector" $trainer | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ .Values.trainer.nodes }}
  parallelism: {{ .Values.trainer.nodes }}
  backoffLimit: {{ .Values.trainer.backoffLimit }}
  # When one node goes, the others fail; all are replaced, and resume from the last checkpoint.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      labels: {{- include "vigor.selector" $trainer | nindent 8 }}
    spec: {{- include "vigor.pod" $trainer | nindent 6 }}
      restartPolicy: Never
      terminationGracePeriodSeconds: {{ int .Values.trainer.stopGraceSeconds }}
      subdomain: {{ $name }}
      containers:
        - name: trainer
          image: {{ .Values.trainer.image | default (include "vigor.image" $trainer) }}
          workingDir: /srv/shared
          command:
            - torchrun
            - --nnodes={{ .Values.trainer.nodes }}
            - --nproc-per-node={{ $gpus }}
            - --node-rank=$(NODE_RANK)
            - --master-addr={{ $job }}-0.{{ $name }}
            - --master-port=29500
            - --module
            - vigor_cli
          args:
            - train
            - /srv/config/train.toml
            - --allocator.url=http://{{ include "vigor.name" (list . "allocator") }}:8700
            # The engines may still be downloading and compiling.
            - --run.wait_s={{ include "vigor.setting" (list . "run" "wait_s") | default 3600 }}
            - --logging.metrics_host={{ include "vigor.setting" (list . "logging" "metrics_host") | default "0.0.0.0" }}
            - --logging.metrics_port={{ $metricsPort }}
            # Without a GPU it must fail, and not train on the CPU.
            - --trainer.device={{ ternary "cpu" "cuda" (eq (include "vigor.setting" (list . "trainer" "device")) "cpu") }}
            {{- with $agent }}
            - {{ print "--agent.name=" . | quote }}
            {{- end }}
            {{- include "vigor.overrides" . | trim | nindent 12 }}
          env:
            - name: VIGOR_PREPARED
              value: allocator,verifier,judge{{ if include "vigor.engineReplicas" . }},engine{{ end }}
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            # torchrun would kill the ranks 30 s after SIGTERM, while they save.
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: {{ int .Values.trainer.stopGraceSeconds | quote }}}
            {{- include "vigor.modelCache" . | nindent 12 }}
            {{- include "vigor.secretVariable" (list . "VIGOR_API_KEY" "api-key") | nindent 12 }}
            {{- include "vigor.secretVariable" (list . "HF_TOKEN" "hf-token") | nindent 12 }}
            {{- include "vigor.extraEnv" $trainer | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ $metricsPort }}}
          securityContext: {{- include "vigor.confined" false | nindent 12 }}
          resources: {{- include "vigor.gpuResources" (list .Values.trainer.resources $gpus) | nindent 12 }}
          volumeMounts:
            - {name: shared, mountPath: /srv/shared}
            {{- include "vigor.commonMounts" $trainer | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
      volumes: {{- include "vigor.volumes" $trainer | nindent 8 }}
        - name: shm
          emptyDir: {medium: Memory}
{{- end }}
