graph:
  nodes:
    path: nodes.csv
    features:
    - size
    - land
  edges:
    path: edges.csv
    weight: share
  undirected: true
  partitions: 2
model: three_layers:Net
checkpoints:
  keep: 1
resources:
  trainers: 1
training:
  epochs: 1
  batch_size: 32
  shards: 2
  lr: 0.02
