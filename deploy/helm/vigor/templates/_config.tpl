{{/* What the run's config asks of the cluster. The services read the rest by `vigor prepare`. */}}

{{/* A key of the config after trainer.args, as text; empty if unset. Takes (list ROOT SECTION KEY). */}}
{{- define "vigor.setting" -}}
{{- $trainer := (first .).Values.trainer -}}
{{- if $trainer.enabled -}}
  {{- $flag := printf `--%s\.%s[= ]` (index . 1) (replace "_" "[-_]" (last .)) -}}
  {{- with regexFindAll (print $flag `\S+`) (join " " $trainer.args) -1 -}}
    {{- $text := regexReplaceAll $flag (last .) "" | trimAll `"'` -}}
    {{- if ne $text "null" }}{{ $text }}{{ end -}}
  {{- else -}}
    {{- $value := fromToml $trainer.config | dig (index . 1) (last .) "" | toString -}}
    {{- if ne $value "[]" }}{{ $value }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* A value of the chart that is also a key of the config. Takes (list ROOT SECTION KEY NAME VALUE DEFAULT). */}}
{{- define "vigor.agreed" -}}
{{- $setting := include "vigor.setting" (slice . 0 3) -}}
{{- $value := index . 4 | default "" -}}
{{- $value = ternary (int $value) $value (kindIs "float64" $value) | toString -}}
{{- if and $setting $value (ne $setting $value) -}}
  {{- $key := printf "%s.%s" (index . 1) (index . 2) -}}
  {{- fail (printf "the config has %s = %s, but the chart's %s makes it %s; unset that, or add --%s=null to trainer.args" $key $setting (index . 3) $value $key) -}}
{{- end -}}
{{ $setting | default $value | default (last .) }}
{{- end }}

{{/* The rest take ROOT, unless they say otherwise. */}}

{{- define "vigor.engineKind" -}}
{{ include "vigor.agreed" (list . "engine" "kind" "engine.kind" .Values.engine.kind "vllm") }}
{{- end }}

{{/* Empty if the user brings the engines. */}}
{{- define "vigor.engineReplicas" -}}
{{- if ne (toString .Values.engine.replicas) "0" -}}
{{ include "vigor.agreed" (list . "engine" "replicas" "engine.replicas" .Values.engine.replicas 2) }}
{{- end -}}
{{- end }}

{{- define "vigor.engineGpus" -}}
{{ include "vigor.agreed" (list . "engine" "tensor_parallel" "engine.gpus" .Values.engine.gpus 1) }}
{{- end }}

{{/* On each node. */}}
{{- define "vigor.trainerGpus" -}}
{{- $nodes := .Values.trainer.nodes -}}
{{- $asked := mul $nodes (.Values.trainer.gpus | default 0) -}}
{{- $ranks := include "vigor.agreed" (list . "trainer" "processes" "trainer.gpus" $asked (int $nodes)) -}}
{{- if mod $ranks $nodes -}}
  {{- fail (printf "trainer.processes = %s cannot be spread evenly over trainer.nodes = %v" $ranks $nodes) -}}
{{- end -}}
{{ div $ranks $nodes }}
{{- end }}

{{- define "vigor.judgeUrl" -}}
{{ include "vigor.agreed" (list . "judge" "url" "verifier.judge.url" .Values.verifier.judge.url "") }}
{{- end }}

{{/* Empty unless the config has an agent to run. */}}
{{- define "vigor.hasAgent" -}}
{{- range list "function" "tools" "environment" "command" -}}
  {{- if include "vigor.setting" (list $ "agent" .) }}true{{ end -}}
{{- end -}}
{{- end }}

{{/* It changes with the agent, so that an old pod takes no episode of the run after an upgrade. */}}
{{- define "vigor.agentName" -}}
{{- $agent := list (include "vigor.configLabel" (list . "agents")) .Values.image (pick .Values.agents "image" "args" "env") -}}
{{ include "vigor.setting" (list . "agent" "name") | default (print "agent-" (toJson $agent | sha256sum | trunc 8)) }}
{{- end }}

{{/* The overrides that every reader of the config gets, as a YAML list. */}}
{{- define "vigor.overrides" -}}
{{- if .Values.trainer.enabled }}
{{- range .Values.trainer.args }}
- {{ quote . }}
{{- end }}
{{- else }}
- {{ printf "--model.name=%s" .Values.engine.model | quote }}
- --data.train=none
{{- with int .Values.engine.loraRank }}
- --trainer.lora.rank={{ . }}
{{- end }}
{{- end }}
{{- if include "vigor.engineReplicas" . }}
- --engine.kind={{ include "vigor.engineKind" . }}
- --engine.tensor_parallel={{ include "vigor.engineGpus" . }}
{{- with include "vigor.agreed" (list . "engine" "context_length" "engine.contextLength" .Values.engine.contextLength "") }}
- --engine.context_length={{ . }}
{{- end }}
{{- end }}
{{- with include "vigor.judgeUrl" . }}
- {{ printf "--judge.url=%s" . | quote }}
{{- end }}
{{- with include "vigor.agreed" (list . "judge" "model" "verifier.judge.model" .Values.verifier.judge.model "") }}
- {{ printf "--judge.model=%s" . | quote }}
{{- end }}
{{- end }}

{{/* Fails on a config that a cluster cannot follow. */}}
{{- define "vigor.checkConfig" -}}
{{- $_ := include "vigor.setting" (list . "model" "name") | required "trainer.config must be TOML with [model] name" -}}
{{- if fromToml .Values.trainer.config | dig "allocator" "url" "" -}}
  {{- fail "the config sets allocator.url, but the chart starts its own allocator; remove it" -}}
{{- end -}}
{{- range list "engine.url" "engine.python" "engine.gpus" "verifier.url" -}}
  {{- if include "vigor.setting" (prepend (splitList "." .) $) -}}
    {{- fail (printf "the config sets %s, which the chart cannot follow; remove it, or add --%s=null to trainer.args" . .) -}}
  {{- end -}}
{{- end -}}
{{- if include "vigor.engineReplicas" . -}}
  {{- if eq (include "vigor.engineKind" .) "builtin" -}}
    {{- fail "the chart runs vLLM or SGLang, and the config has engine.kind = builtin; add --engine.kind=vllm to trainer.args" -}}
  {{- end -}}
  {{- if eq (include "vigor.setting" (list . "engine" "colocate")) "true" -}}
    {{- fail "the config has engine.colocate = true, but pods cannot share GPUs; split them in trainer.args, such as 8 by {--engine.colocate=false,--engine.replicas=4,--trainer.processes=4}" -}}
  {{- end -}}
{{- end -}}
{{- if and (eq (include "vigor.setting" (list . "engine" "transport")) "broadcast") (not .Values.trainer.image) -}}
  {{- fail "engine.transport = broadcast needs a trainer with the engines' NCCL; build the target `broadcast` of deploy/trainer.Dockerfile, and name it in trainer.image" -}}
{{- end -}}
{{- end }}

{{/*
A label that changes with what a service reads of the config, so that an upgrade replaces its pods.
Takes (list ROOT COMPONENT).
*/}}
{{- define "vigor.configLabel" -}}
{{- $values := (first .).Values -}}
{{- $config := fromToml $values.trainer.config -}}
{{- $read := get (dict
  "engine" (list (pick $config "engine" "model") (dig "trainer" "lora" "" $config))
  "verifier" (list (pick $config "verifier" "rewards" "judge") $values.trainer.files)
  "agents" (list (pick $config "agent" "model" "data") $values.trainer.files)
  "allocator" (pick $config "allocator")
) (last .) -}}
vigor/config: {{ list $read (include "vigor.overrides" (first .)) | toJson | sha256sum | trunc 8 | quote }}
{{- end }}

{{/* The init container that writes a service's command line. Takes (list ROOT COMPONENT). */}}
{{- define "vigor.prepare" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
- name: prepare
  image: {{ include "vigor.image" (list $root "allocator") }}
  workingDir: /srv/shared
  args:
    - prepare
    - {{ last . }}
    - --out=/srv/launch/{{ last . }}
    {{- if $root.Values.trainer.enabled }}
    - --config=/srv/config/train.toml
    {{- end }}
    {{- include "vigor.overrides" $root | trim | nindent 4 }}
  env:
    {{- include "vigor.modelCache" $root | nindent 4 }}
    {{- include "vigor.secretVariable" (list $root "HF_TOKEN" "hf-token") | nindent 4 }}
    {{- include "vigor.extraEnv" . | nindent 4 }}
  securityContext:
    {{- include "vigor.confined" false | nindent 4 }}
    # Even beside an engine that runs as root, since the trainer writes to the model cache too.
    runAsUser: 10001
  resources:
    requests: {{- toYaml ($values.resources.requests | default dict) | nindent 6 }}
  volumeMounts:
    - {name: shared, mountPath: /srv/shared}
    - {name: launch, mountPath: /srv/launch/{{ last . }}}
    {{- include "vigor.commonMounts" . | nindent 4 }}
{{- end }}

{{/* Takes (list COMPONENT MODE). */}}
{{- define "vigor.launcher" -}}
[python3, /srv/launch/{{ first . }}/launcher.py, {{ last . }}, /srv/launch/{{ first . }}/launch.json]
{{- end }}
