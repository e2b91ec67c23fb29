# Required: NAME:TAG of an image built from deploy/Dockerfile.
image: ""
imagePullSecrets: []

# Existing secrets that hold URLs. The database is required; the broker is not.
database: {secret: "", key: url}
broker: {secret: "", key: url}

# Required: an existing kubernetes.io/tls secret for both ports, or else allowPlaintext.
tlsSecret: ""
allowPlaintext: false

# Names that the HTTP port answers to, besides the service's own.
allowedHosts: []

# Other settings, by their names in docs/server.md, such as `llm_model_id: NAME`.
settings:
  # On the volume, since the server starts in a read-only folder.
  profile: /data/profile
  agents_file: /data/well-known-agents.json

# Existing secrets whose keys become variables, such as LLM_API_KEY or WIKI_TOKEN.
envSecrets: []

# Entries of mcp.json; see docs/mcp.md. A command must be in the image.
#   wiki:
#     url: https://wiki.example/mcp
#     headers: {Authorization: "Bearer ${WIKI_TOKEN}"}
mcpServers: {}

# To run scripts in pods, name an existing namespace that holds nothing else: the server may make
# and remove any pod there. Other keys are those of [scripts] in docs/scripts.md.
scripts: {namespace: ""}

# The data folder, with the server's and the owner's keys and MCP tokens. It outlives the release.
persistence: {existingClaim: "", storageClass: "", size: 1Gi}

resources:
  requests: {cpu: 250m, memory: 512Mi}
  limits: {memory: 2Gi}
