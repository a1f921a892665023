graph:
  arrays: graph.npz
  partitions: 2
model:
  name: rgcn
  hidden: 4
checkpoints:
  keep: 1
resources:
  trainers: 1
training:
  epochs: 1
  batch_size: 32
  shards: 2
  lr: 0.02
