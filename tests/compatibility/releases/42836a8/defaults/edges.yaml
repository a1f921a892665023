graph:
  node_types:
    user: &id001
      path: nodes.csv
      features:
      - size
      - land
    item: *id001
  edge_types:
    rates:
      path: edges.csv
      label: low
      features:
      - stars
      source_type: user
      target_type: item
  partitions: 2
model:
  hidden: 4
task: edge_classification
checkpoints:
  keep: 1
resources:
  trainers: 1
training:
  epochs: 1
  batch_size: 32
  shards: 2
  lr: 0.02
