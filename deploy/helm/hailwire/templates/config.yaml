apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-env" (include "hailwire.name" .) | quote }}
  labels: {{- include "hailwire.labels" . | nindent 4 }}
data: {{- include "hailwire.variables" . | trim | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-files" (include "hailwire.name" .) | quote }}
  labels: {{- include "hailwire.labels" . | nindent 4 }}
data:
  hailwire.toml: {{ include "hailwire.toml" . | quote }}
  {{- with .Values.mcpServers }}
  mcp.json: {{ dict "mcpServers" . | toJson | quote }}
  {{- end }}
