{{- if not (or (include "hailwire.several" .) .Values.persistence.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "hailwire.name" . | quote }}
  labels: {{- include "hailwire.labels" . | nindent 4 }}
  annotations:
    # The database outlives the release, so the keys that go with it must too.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.persistence.size }}
{{- end }}
