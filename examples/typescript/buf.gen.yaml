version: v2
clean: true
inputs:
  - directory: ../../proto
plugins:
  - local: [node, node_modules/@bufbuild/protoc-gen-es/bin/protoc-gen-es]
    out: gen
    opt: [target=ts, import_extension=js]
