{{- $name := include "hailwire.name" . }}
{{- $scheme := empty .Values.tlsSecret | ternary "HTTP" "HTTPS" }}
{{- $drain := ternary .Values.settings.drain_seconds 30 (hasKey .Values.settings "drain_seconds") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ quote $name }}
  labels: {{- include "hailwire.labels" . | nindent 4 }}
spec:
  # One server runs a database at a time, so the old one must end before the new one starts.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "hailwire.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hailwire.labels" . | nindent 8 }}
      annotations:
        # Settings are read only at the start. mcp.json is watched, and needs no restart.
        checksum/variables: {{ include "hailwire.variables" . | sha256sum | quote }}
        checksum/toml: {{ include "hailwire.toml" . | sha256sum | quote }}
    spec:
      # A service called hailwire would add HAILWIRE_PORT, and an unknown setting is an error.
      enableServiceLinks: false
      automountServiceAccountToken: {{ not (empty .Values.scripts.namespace) }}
      {{- if .Values.scripts.namespace }}
      serviceAccountName: {{ quote $name }}
      {{- end }}
      # The pause process then reaps what MCP servers leave behind.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ add $drain 15 }}
      imagePullSecrets:
        {{- range .Values.imagePullSecrets }}
        - name: {{ quote . }}
        {{- else }} []
        {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Or each mount would open the keys to the group.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: {{ required "set image to one built from deploy/Dockerfile" .Values.image | quote }}
          args: [serve]
          workingDir: /config
          envFrom:
            - configMapRef: {name: {{ printf "%s-env" $name | quote }}}
            {{- range .Values.envSecrets }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          env:
            - name: HAILWIRE_DATABASE
              valueFrom:
                secretKeyRef:
                  name: {{ required "set database.secret to a secret with PostgreSQL's URL" .Values.database.secret | quote }}
                  key: {{ quote .Values.database.key }}
            {{- if .Values.broker.secret }}
            - name: HAILWIRE_BROKER
              valueFrom:
                secretKeyRef:
                  name: {{ quote .Values.broker.secret }}
                  key: {{ quote .Values.broker.key }}
            {{- end }}
          ports:
            - {name: http, containerPort: 5200}
            - {name: grpc, containerPort: 5201}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          # Not /healthz, which fails while the broker is away: a restart would not mend that.
          livenessProbe:
            tcpSocket: {port: http}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /config, readOnly: true}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default $name | quote }}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
        - name: config
          configMap: {name: {{ printf "%s-files" $name | quote }}}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
