# GCN on the whole of PubMed, with its public split. PyG downloads it into `root` unless it is there.
name: pubmed-full
graph:
  pyg:
    dataset: Planetoid
    args:
      root: ${PLANETOID_ROOT:-~/raygnn_data/planetoid}
      name: PubMed
    transforms: [NormalizeFeatures]
  partitions: 2
model: {name: gcn, hidden: 64, layers: 2, dropout: 0.5}
training: {mode: full_graph, epochs: 200, lr: 0.01, weight_decay: 5e-4}
resources: {trainers: 2}
