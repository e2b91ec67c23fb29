{{- if include "hailwire.several" . }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "hailwire.name" . | quote }}
  labels: {{- include "hailwire.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "hailwire.labels" . | nindent 6 }}
{{- end }}
