{{- if .Values.networkPolicy.enabled }}
{{- $monitors := .Values.networkPolicy.monitors | default list }}
{{- /* Who may connect to each component: other components, and then peers from the values. */}}
{{- $callers := dict
  "allocator" (list (list "trainer" "agents") (concat (.Values.networkPolicy.clients | default list) $monitors))
  "verifier" (list (list "allocator" "agents") $monitors)
  "agents" (list (list "agents") $monitors)
  "engine" (list (list "allocator" "trainer") list)
  "redis" (list (list "allocator") list)
  "trainer" (list (list "trainer" "engine") list)
}}
{{- range $name, $allowed := $callers }}
{{- $component := list $ $name }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "vigor.metadata" $component | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "vigor.selector" $component | nindent 6 }}
  {{- if eq $name "verifier" }}
  # It runs the model's programs, so it may connect to nothing but a judge.
  policyTypes: [Ingress, Egress]
  {{- with include "vigor.judgeUrl" $ }}
  {{- $url := urlParse . }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- with $.Values.networkPolicy.judge }}
    - to: {{- toYaml . | nindent 8 }}
    {{- else }}
    - ports: [{port: {{ regexFind `:\d+$` $url.host | trimPrefix ":" | default (ternary 443 80 (eq $url.scheme "https")) }}}]
    {{- end }}
  {{- end }}
  {{- else }}
  policyTypes: [Ingress]
  {{- end }}
  ingress:
    - from:
        {{- range first $allowed }}
        - podSelector:
            matchLabels: {{- include "vigor.selector" (list $ .) | nindent 14 }}
        {{- end }}
        {{- with last $allowed }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- if and (eq $name "trainer") $monitors }}
    - from: {{- toYaml $monitors | nindent 8 }}
      ports: [{port: http}]
    {{- end }}
{{- end }}
{{- end }}
