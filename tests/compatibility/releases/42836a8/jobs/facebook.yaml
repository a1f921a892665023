# GraphSAGE on the Facebook page-page graph (Rozemberczki, Allen and Sarkar 2021), from its own three files.
# FACEBOOK_DIR is the folder that holds them.
name: facebook
graph:
  nodes:
    path: ${FACEBOOK_DIR}/facebook_target.csv
    id: id
    label: page_type
    features:
      - path: ${FACEBOOK_DIR}/facebook_features.json
  edges:
    path: ${FACEBOOK_DIR}/facebook_edges.csv
    source: id_1
    target: id_2
  undirected: true
  split: {train: 0.6, val: 0.2, test: 0.2}
  partitions: 2
task: node_classification
model: {name: sage, hidden: 64, layers: 2, dropout: 0.5}
training:
  epochs: 10
  batch_size: 1024
  num_neighbors: [15, 10]
  lr: 0.01
  patience: 3
resources:
  trainers: 2
