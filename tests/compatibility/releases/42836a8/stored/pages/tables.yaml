name: pages
graph:
  nodes:
    path: pages.csv
    label: kind
    features:
    - words
    - country
    - created
    scale: standard
    missing: mean
  edges: links.csv
  undirected: true
  partitions: 2
model:
  name: sage
  hidden: 8
  layers: 2
  dropout: 0.2
training:
  epochs: 3
  batch_size: 4
  num_neighbors:
  - 3
  - 2
  shards: 2
  lr: 0.01
checkpoints:
  keep: 1
