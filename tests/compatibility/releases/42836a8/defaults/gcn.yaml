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
model:
  name: gcn
  hidden: 4
task:
  metric: average_precision
checkpoints:
  keep: 1
resources:
  trainers: 1
training:
  epochs: 1
  batch_size: 32
  shards: 2
  lr: 0.02
