version: 1
name: arrays
seed: 0
graph:
  nodes: null
  edges: null
  node_types: null
  edge_types: null
  pyg: null
  arrays: /srv/raygnn-defaults/project/graph.npz
  ogb: null
  synthetic: null
  store: null
  undirected: false
  split: null
  feature_dtype: fp32
  partitioner: mincut
  partitions: 2
  keep_partitions: false
  cache_dir: null
task:
  name: node_classification
  target: null
  labels: null
  predict:
  - all
  inference: layerwise
  metric: []
  minimize: false
  loss: null
  class_weights: null
  balance: false
  transform: null
  negatives:
    uniform: 1
    in_shard: false
    hard: null
    hard_per_edge: 1
  decoder: dot
  ranking: true
  k:
  - 10
model:
  name: rgcn
  hidden: 4
  layers: 2
  dropout: 0.5
  heads: 1
  bases: null
  embeddings: null
  import: null
  args: {}
training:
  mode: sampled
  remote_neighbors: hybrid
  init_from: null
  epochs: 1
  batch_size: 32
  num_neighbors:
  - 15
  - 10
  eval_num_neighbors:
  - 15
  - 10
  sampling: auto
  shards: 2
  lr: 0.02
  embedding_lr: null
  weight_decay: 0.0
  patience: null
  precision: fp32
resources:
  trainers:
    min: 1
    max: 1
  device: auto
  samplers: auto
  prefetch: auto
  memory_per_node: null
  device_memory: null
  feature_cache: auto
  placement:
    partitions: {}
    samplers: {}
    trainers: {}
  local_dir: null
  wait_timeout_s: 600.0
  start_timeout_s: 1800.0
  rendezvous_timeout_s: 60.0
  step_timeout_s: 600.0
  heartbeat_timeout_s: 10.0
  max_failures: 5
checkpoints:
  every_s: 60.0
  every_steps: null
  keep: 1
tensorboard: null
output: /srv/raygnn-defaults/project/arrays
