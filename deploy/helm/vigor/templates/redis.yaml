{{- if include "vigor.bundlesRedis" . }}
{{- $redis := list . "redis" }}
apiVersion: v1
kind: Service
metadata: {{- include "vigor.metadata" $redis | nindent 2 }}
spec:
  selector: {{- include "vigor.selector" $redis | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "vigor.metadata" $redis | nindent 2 }}
spec:
  serviceName: {{ include "vigor.name" $redis }}
  selector:
    matchLabels: {{- include "vigor.selector" $redis | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vigor.selector" $redis | nindent 8 }}
    spec: {{- include "vigor.pod" $redis | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          args: [redis-server, --appendonly, "yes", --appendfsync, always, --save, "",
                 --maxmemory-policy, noeviction, --requirepass, "$(REDISCLI_AUTH)"]
          env: {{- include "vigor.secretVariable" (list . "REDISCLI_AUTH" "redis-password") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -q PONG"]}
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
          securityContext: {{- include "vigor.confined" true | nindent 12 }}
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          volumeMounts:
            - {name: journal, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: journal}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.redis.storage }}}
{{- end }}
