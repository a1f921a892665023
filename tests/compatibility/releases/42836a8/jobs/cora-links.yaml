# Link prediction on Cora's citations. PyG downloads Cora into `root` unless it is there.
name: cora-links
graph:
  pyg:
    dataset: Planetoid
    args:
      root: ${PLANETOID_ROOT:-~/raygnn_data/planetoid}
      name: Cora
  split: {train: 0.85, val: 0.05, test: 0.1}
  partitions: 2
task: link_prediction
model: {name: gcn, hidden: 128, layers: 2, dropout: 0}
training: {epochs: 8, batch_size: 512, num_neighbors: [15, 10], lr: 0.003}
resources:
  trainers: 2
