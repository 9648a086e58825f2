# The shape of MLPerf's DLRM-v2: 26 tables and 204,184,588 rows, 97.4 GiB in fp32.
# It can be planned with no checkpoint: shardbag plan examples/dlrm.yaml --shards 4 --memory 32GiB
tables:
  - {name: cat_0, num_embeddings: 40000000, embedding_dim: 128, pooling: sum, ids_per_bag: 3}
  - {name: cat_1, num_embeddings: 39060, embedding_dim: 128, pooling: sum, ids_per_bag: 2}
  - {name: cat_2, num_embeddings: 17295, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_3, num_embeddings: 7424, embedding_dim: 128, pooling: sum, ids_per_bag: 2}
  - {name: cat_4, num_embeddings: 20265, embedding_dim: 128, pooling: sum, ids_per_bag: 6}
  - {name: cat_5, num_embeddings: 3, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_6, num_embeddings: 7122, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_7, num_embeddings: 1543, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_8, num_embeddings: 63, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_9, num_embeddings: 40000000, embedding_dim: 128, pooling: sum, ids_per_bag: 7}
  - {name: cat_10, num_embeddings: 3067956, embedding_dim: 128, pooling: sum, ids_per_bag: 3}
  - {name: cat_11, num_embeddings: 405282, embedding_dim: 128, pooling: sum, ids_per_bag: 8}
  - {name: cat_12, num_embeddings: 10, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_13, num_embeddings: 2209, embedding_dim: 128, pooling: sum, ids_per_bag: 6}
  - {name: cat_14, num_embeddings: 11938, embedding_dim: 128, pooling: sum, ids_per_bag: 9}
  - {name: cat_15, num_embeddings: 155, embedding_dim: 128, pooling: sum, ids_per_bag: 5}
  - {name: cat_16, num_embeddings: 4, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_17, num_embeddings: 976, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_18, num_embeddings: 14, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_19, num_embeddings: 40000000, embedding_dim: 128, pooling: sum, ids_per_bag: 12}
  - {name: cat_20, num_embeddings: 40000000, embedding_dim: 128, pooling: sum, ids_per_bag: 100}
  - {name: cat_21, num_embeddings: 40000000, embedding_dim: 128, pooling: sum, ids_per_bag: 27}
  - {name: cat_22, num_embeddings: 590152, embedding_dim: 128, pooling: sum, ids_per_bag: 10}
  - {name: cat_23, num_embeddings: 12973, embedding_dim: 128, pooling: sum, ids_per_bag: 3}
  - {name: cat_24, num_embeddings: 108, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
  - {name: cat_25, num_embeddings: 36, embedding_dim: 128, pooling: sum, ids_per_bag: 1}
