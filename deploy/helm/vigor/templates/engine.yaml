{{- if include "vigor.engineReplicas" . }}
{{- $engine := list . "engine" }}
{{- $kind := include "vigor.engineKind" . }}
# Headless: its name resolves to every engine, and the allocators route by load and prefix cache.
apiVersion: v1
kind: Service
metadata: {{- include "vigor.metadata" $engine | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "vigor.selector" $engine | nindent 4 }}
    {{- include "vigor.configLabel" $engine | nindent 4 }}
  ports:
    - {name: generate, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "vigor.metadata" $engine | nindent 2 }}
spec:
  replicas: {{ include "vigor.engineReplicas" . }}
  # A surge would wait for a GPU that the cluster may not have.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "vigor.selector" $engine | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vigor.selector" $engine | nindent 8 }}
        {{- include "vigor.configLabel" $engine | nindent 8 }}
    spec: {{- include "vigor.pod" $engine | nindent 6 }}
      initContainers: {{- include "vigor.prepare" $engine | nindent 8 }}
      containers:
        - name: engine
          image: {{ get .Values.engine.images $kind | quote }}
          workingDir: /srv/shared
          command: {{ include "vigor.launcher" (list "engine" "exec") }}
          args: {{ toJson .Values.engine.args }}
          env:
            # The images know no user 10001, and their compilers need a home to write to.
            - {name: HOME, value: /tmp}
            - {name: USER, value: vigor}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: HF_HUB_OFFLINE, value: "1"}
            {{- include "vigor.secretVariable" (list . "VIGOR_API_KEY" "api-key") | nindent 12 }}
            {{- include "vigor.extraEnv" $engine | nindent 12 }}
          ports:
            - {name: generate, containerPort: 8000}
          startupProbe:
            httpGet: {path: {{ ternary "/health" "/ready" (eq $kind "vllm") }}, port: generate}
            failureThreshold: 360
          # Fails at once after a failed load, and after 20 minutes without an answer.
          livenessProbe:
            exec: {command: {{ include "vigor.launcher" (list "engine" "alive") }}}
            timeoutSeconds: 1260
            failureThreshold: 1
          securityContext:
            {{- if .Values.engine.runAsRoot }}
            allowPrivilegeEscalation: false
            # To read files that only the trainer's user may.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
            {{- else }}
            {{- include "vigor.confined" false | nindent 12 }}
            {{- end }}
          resources: {{- include "vigor.gpuResources" (list .Values.engine.resources (include "vigor.engineGpus" .)) | nindent 12 }}
          volumeMounts:
            - {name: shared, mountPath: /srv/shared, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: launch, mountPath: /srv/launch/engine, readOnly: true}
            {{- include "vigor.commonMounts" $engine | nindent 12 }}
      volumes: {{- include "vigor.volumes" $engine | nindent 8 }}
        - name: shm
          emptyDir: {medium: Memory}
{{- end }}
