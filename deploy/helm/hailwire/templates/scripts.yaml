{{- if .Values.scripts.namespace }}
{{- if eq .Values.scripts.namespace .Release.Namespace }}
  {{- fail "scripts.namespace must be another namespace, since a pod can read the secrets beside it" }}
{{- end }}
{{- $name := include "hailwire.name" . }}
{{- $metadata := dict "name" $name "namespace" .Values.scripts.namespace | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ $metadata }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, deletecollection]}
  - {apiGroups: [""], resources: [pods/attach], verbs: [create, get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ $metadata }}
spec:
  podSelector:
    matchExpressions: [{key: hailwire-script-expiry, operator: Exists}]
  policyTypes: [Ingress, Egress]
{{- end }}
