{{- if include "vigor.hasAgent" . }}
{{- $agents := list . "agents" -}}
{{ include "vigor.scaledService" (append $agents 8703) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "vigor.metadata" $agents | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "vigor.selector" $agents | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vigor.selector" $agents | nindent 8 }}
        {{- include "vigor.configLabel" $agents | nindent 8 }}
      annotations: {checksum/secret: {{ toJson .Values.secret | sha256sum | trunc 8 | quote }}}
    spec: {{- include "vigor.pod" $agents | nindent 6 }}
      initContainers: {{- include "vigor.prepare" $agents | nindent 8 }}
      containers:
        - name: agents
          image: {{ .Values.agents.image | default (include "vigor.image" $agents) }}
          workingDir: /srv/shared
          command: {{ include "vigor.launcher" (list "agents" "exec") }}
          args: {{ prepend .Values.agents.args (print "--name=" (include "vigor.agentName" .)) | toJson }}
          env:
            - {name: HOME, value: /tmp}
            - {name: VIGOR_ALLOCATOR, value: "http://{{ include "vigor.name" (list . "allocator") }}:8700"}
            - {name: VIGOR_VERIFIER, value: "http://{{ include "vigor.name" (list . "verifier") }}:8701"}
            - {name: VIGOR_WORKERS, value: {{ quote .Values.agents.workers }}}
            {{- include "vigor.secretVariable" (list . "VIGOR_API_KEY" "api-key") | nindent 12 }}
            {{- include "vigor.extraEnv" $agents | nindent 12 }}
          ports:
            - {name: http, containerPort: 8703}
          # It answers once the agent's own imports are done.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext: {{- include "vigor.confined" true | nindent 12 }}
          resources: {{- toYaml .Values.agents.resources | nindent 12 }}
          volumeMounts:
            - {name: shared, mountPath: /srv/shared, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: launch, mountPath: /srv/launch/agents, readOnly: true}
            {{- include "vigor.commonMounts" $agents | nindent 12 }}
      volumes: {{- include "vigor.volumes" $agents | nindent 8 }}
        - {name: scratch, emptyDir: {}}
{{- end }}
