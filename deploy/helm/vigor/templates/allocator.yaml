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
      annotations: {checksum/secret: {{ list .Values.secret .Values.redis.externalUrl | toJson | sha256sum | trunc 8 | quote }}}
    spec: {{- include "vigor.pod" $allocator | nindent 6 }}
      containers:
        - name: allocator
          image: {{ include "vigor.image" $allocator }}
          args: {{ concat (list "serve" "allocator") .Values.allocator.args | toJson }}
          env:
            - {name: VIGOR_HOST, value: 0.0.0.0}
            - {name: VIGOR_NAMESPACE, value: "{{ .Release.Namespace }}.{{ .Release.Name }}"}
            - {name: VIGOR_VERIFIER, value: "http://{{ include "vigor.name" (list . "verifier") }}:8701"}
            {{- if .Values.engine.replicas }}
            - {name: VIGOR_ENGINE_DNS, value: "http://{{ include "vigor.name" (list . "engine") }}:8000"}
            {{- end }}
            {{- include "vigor.modelCache" . | nindent 12 }}
            {{- include "vigor.secretVariable" (list . "VIGOR_API_KEY" "api-key") | nindent 12 }}
            {{- include "vigor.secretVariable" (list . "VIGOR_REDIS" "redis-url") | nindent 12 }}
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
            failureThreshold: 6
          securityContext: {{- include "vigor.confined" true | nindent 12 }}
          resources: {{- toYaml .Values.allocator.resources | nindent 12 }}
          # It reads the vocabulary size from the model's config.json.
          volumeMounts:
            - {name: shared, mountPath: /srv/shared, readOnly: true}
      volumes: {{- include "vigor.sharedVolume" . | nindent 8 }}
