# GraphSAGE on a small generated graph. It needs no download and no GPU.
name: quickstart
graph:
  synthetic: {nodes: 10000, degree: 20, features: 32, classes: 8, signal: 0.15}
  split: {train: 0.6, val: 0.2, test: 0.2}
  partitions: 2
task: node_classification
model: {name: sage, hidden: 64, layers: 2, dropout: 0.2}
training:
  epochs: 5
  batch_size: 512
  num_neighbors: [15, 10]
  lr: 0.01
resources:
  device: cpu
