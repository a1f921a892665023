# GCN on Cora's public split, with every neighbour. PyG downloads Cora into `root` unless it is there.
name: cora
graph:
  pyg:
    dataset: Planetoid
    args:
      root: ${PLANETOID_ROOT:-~/raygnn_data/planetoid}
      name: Cora
    transforms: [NormalizeFeatures]
  partitions: 2
task: node_classification
model: {name: gcn, hidden: 64, layers: 2, dropout: 0.5}
training:
  epochs: 200
  batch_size: 140
  num_neighbors: [-1, -1]
  lr: 0.01
  weight_decay: 5e-4
resources:
  trainers: 2
