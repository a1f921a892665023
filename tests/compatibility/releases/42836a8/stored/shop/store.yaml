name: shop
graph:
  store: store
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
