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
  name: {{ printf "%s-mcp" (include "hailwire.name" .) | quote }}
  labels: {{- include "hailwire.labels" . | nindent 4 }}
{{- with .Values.mcpServers }}
data:
  mcp.json: {{ dict "mcpServers" . | toJson | quote }}
{{- end }}
