version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENTS
breaking:
  use:
    - FILE
  # Only the server uses these messages. relay.proto is a file of the release, and is gone now.
  ignore:
    - proto/hailwire/v1/cluster.proto
    - proto/hailwire/v1/relay.proto
    - proto/hailwire/v1/task_record.proto
