apiVersion: v1
kind: Service
metadata:
  name: {{ include "hailwire.name" . | quote }}
  labels: {{- include "hailwire.labels" . | nindent 4 }}
spec:
  selector: {{- include "hailwire.labels" . | nindent 4 }}
  ports:
    - {name: http, port: 5200, targetPort: http}
    - {name: grpc, port: 5201, targetPort: grpc}
