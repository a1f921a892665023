name: shop
graph:
  node_types:
    user: {}
    item:
      path: items.csv
      features:
      - column: price
        scale: log
      - aisle
  edge_types:
    buys:
      path: orders.csv
      source_type: user
      target_type: item
  undirected: true
  split:
    train: 0.7
    val: 0.15
    test: 0.15
  partitions: 2
task:
  name: link_prediction
  negatives: 3
  decoder: distmult
  k:
  - 5
model:
  name: sage
  hidden: 12
  layers: 2
  dropout: 0.1
  embeddings:
    user: 4
    item: 2
training:
  epochs: 4
  batch_size: 8
  num_neighbors:
  - 3
  - 2
  shards: 2
  lr: 0.02
  embedding_lr: 0.05
checkpoints:
  keep: 1
