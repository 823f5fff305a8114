{{- $verifier := list . "verifier" -}}
{{ include "vigor.scaledService" (append $verifier 8701) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "vigor.metadata" $verifier | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "vigor.selector" $verifier | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vigor.selector" $verifier | nindent 8 }}
        {{- include "vigor.configLabel" $verifier | nindent 8 }}
      annotations: {checksum/secret: {{ toJson .Values.secret | sha256sum | trunc 8 | quote }}}
    spec: {{- include "vigor.pod" $verifier | nindent 6 }}
      initContainers: {{- include "vigor.prepare" $verifier | nindent 8 }}
      containers:
        - name: verifier
          image: {{ include "vigor.image" $verifier }}
          command: {{ include "vigor.launcher" (list "verifier" "exec") }}
          args: {{ toJson .Values.verifier.args }}
          env:
            - {name: VIGOR_WORKERS, value: {{ quote .Values.verifier.workers }}}
            {{- include "vigor.secretVariable" (list . "VIGOR_API_KEY" "api-key") | nindent 12 }}
            {{- include "vigor.secretVariable" (list . "VIGOR_JUDGE_API_KEY" "judge-api-key") | nindent 12 }}
            {{- include "vigor.extraEnv" $verifier | nindent 12 }}
          ports:
            - {name: http, containerPort: 8701}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext: {{- include "vigor.confined" true | nindent 12 }}
          resources: {{- toYaml .Values.verifier.resources | nindent 12 }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: launch, mountPath: /srv/launch/verifier, readOnly: true}
            {{- include "vigor.commonMounts" $verifier | nindent 12 }}
      volumes: {{- include "vigor.volumes" $verifier | nindent 8 }}
        - name: scratch
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
