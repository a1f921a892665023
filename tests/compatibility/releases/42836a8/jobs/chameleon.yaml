# The monthly traffic of Wikipedia's articles on chameleons (Rozemberczki, Allen and Sarkar 2021), on a log scale.
# CHAMELEON_DIR is the folder of its three files.
name: chameleon
graph:
  nodes:
    path: ${CHAMELEON_DIR}/chameleon_target.csv
    label: target
    features:
      - path: ${CHAMELEON_DIR}/chameleon_features.json
  edges:
    path: ${CHAMELEON_DIR}/chameleon_edges.csv
    source: id1
    target: id2
  undirected: true
  split: {train: 0.6, val: 0.2, test: 0.2}
  partitions: 2
task: {name: node_regression, transform: log, metric: r2}
model: {name: sage, hidden: 64, layers: 2, dropout: 0.5}
training: {epochs: 25, batch_size: 512, num_neighbors: [25, 10], lr: 0.003}
resources:
  trainers: 2
