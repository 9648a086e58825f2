# tests/deploy/languages/test_protos.py runs `buf lint`, and `buf breaking` against the release.
version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
  ignore:
    # KServe's protocol fixes these names.
    - protos/kserve
  ignore_only:
    # The services' names are in the path of every call, so a new name would break every caller.
    SERVICE_SUFFIX: &services
      - protos/shardbag/v1/embeddings.proto
      - protos/shardbag/v1/shards.proto
    # Both streams carry the same frames, and a router passes on the Model that shards describe.
    # These messages' names are released, as is Cluster's.
    RPC_REQUEST_RESPONSE_UNIQUE: *services
    RPC_REQUEST_STANDARD_NAME: *services
    RPC_RESPONSE_STANDARD_NAME: *services
    # Zero is a real default, such as float32: it is what a peer means if it predates the field.
    ENUM_ZERO_VALUE_SUFFIX:
      - protos/shardbag/v1/copies.proto
      - protos/shardbag/v1/embeddings.proto
      - protos/shardbag/v1/model.proto
      - protos/shardbag/v1/shards.proto
breaking:
  # The strictest set: it protects generated code, and not only the wire.
  use:
    - FILE
  # The release has neither option, and buf counts adding one as a change. The tests hold their
  # values instead. docs/clients/other-languages.md says what they mean for code made from the release.
  except:
    - FILE_SAME_GO_PACKAGE
    - FILE_SAME_JAVA_PACKAGE
