graph:
  nodes:
    path: nodes.csv
    features:
    - size
    - land
  edges: edges.csv
  partitions: 2
model:
  hidden: 4
task:
  name: link_prediction
  negatives:
    in_shard: true
checkpoints:
  keep: 1
resources:
  trainers: 1
training:
  epochs: 1
  batch_size: 32
  shards: 2
  lr: 0.02
