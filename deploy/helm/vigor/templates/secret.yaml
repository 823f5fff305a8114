{{- if not .Values.secret.existing }}
{{- $secret := list . "secret" }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "vigor.name" $secret)).data | default dict }}
{{- $password := get $kept "redis-password" | b64dec | default (randAlphaNum 32) }}
{{- $url := .Values.redis.externalUrl }}
{{- if include "vigor.bundlesRedis" . }}
{{- $url = printf "redis://:%s@%s:6379/0" $password (include "vigor.name" (list . "redis")) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata: {{- include "vigor.metadata" $secret | nindent 2 }}
data:
  api-key: {{ .Values.secret.apiKey | default (get $kept "api-key" | b64dec) | default (randAlphaNum 32) | b64enc }}
  redis-password: {{ b64enc $password }}
  redis-url: {{ required "without the bundled Redis, set redis.externalUrl or secret.existing" $url | b64enc }}
  {{- with .Values.secret.judgeApiKey }}
  judge-api-key: {{ b64enc . }}
  {{- end }}
  {{- with .Values.secret.hfToken }}
  hf-token: {{ b64enc . }}
  {{- end }}
{{- end }}
