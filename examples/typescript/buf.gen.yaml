version: v2
clean: true
inputs:
  # From `hailwire protos protos`.
  - binary_image: protos/hailwire.binpb
    paths: [hailwire, google/rpc]
plugins:
  - local: [node, node_modules/@bufbuild/protoc-gen-es/bin/protoc-gen-es]
    out: gen
    opt: [target=ts, import_extension=js]
