{{- $allocator := list . "allocator" -}}
{{ include "vigor.scaledService" (append $allocator 8700) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "vigor.metadata" $allocator | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "vigor.selector" $allocator | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vigor.selector" $allocator | nindent 8 }}
        {{- include "vigor.configLabel" $allocator | nindent 8 }}
      annotations: {checksum/secret: {{ list .Values.secret .Values.redis.externalUrl | toJson | sha256sum | trunc 8 | quote }}}
    spec: {{- include "vigor.pod" $allocator | nindent 6 }}
      initContainers: {{- include "vigor.prepare" $allocator | nindent 8 }}
      containers:
        - name: allocator
          image: {{ include "vigor.image" $allocator }}
          command: {{ include "vigor.launcher" (list "allocator" "exec") }}
          args: {{ toJson .Values.allocator.args }}
          env:
            - {name: VIGOR_NAMESPACE, value: "{{ .Release.Namespace }}.{{ .Release.Name }}"}
            - {name: VIGOR_VERIFIER, value: "http://{{ include "vigor.name" (list . "verifier") }}:8701"}
            {{- if include "vigor.engineReplicas" . }}
            - {name: VIGOR_ENGINE_DNS, value: "http://{{ include "vigor.name" (list . "engine") }}:8000"}
            {{- end }}
            {{- include "vigor.modelCache" . | nindent 12 }}
            {{- include "vigor.secretVariable" (list . "VIGOR_API_KEY" "api-key") | nindent 12 }}
            {{- include "vigor.secretVariable" (list . "VIGOR_REDIS" "redis-url") | nindent 12 }}
            {{- include "vigor.extraEnv" $allocator | nindent 12 }}
          ports:
            - {name: http, containerPort: 8700}
          # Not /readyz, which fails while no engine serves: the Service must then still take the
          # calls that add an engine or set the policy.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 9
          securityContext: {{- include "vigor.confined" true | nindent 12 }}
          resources: {{- toYaml .Values.allocator.resources | nindent 12 }}
          # It reads the model's config.json, and checks a folder of weights before an engine loads it.
          volumeMounts:
            - {name: shared, mountPath: /srv/shared, readOnly: true}
            - {name: launch, mountPath: /srv/launch/allocator, readOnly: true}
            {{- include "vigor.commonMounts" $allocator | nindent 12 }}
      volumes: {{- include "vigor.volumes" $allocator | nindent 8 }}
