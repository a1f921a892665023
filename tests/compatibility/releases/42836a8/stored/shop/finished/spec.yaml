version: 1
name: shop
seed: 0
graph:
  nodes: null
  edges: null
  node_types: null
  edge_types: null
  pyg: null
  arrays: null
  ogb: null
  synthetic: null
  store: /srv/raygnn-example/stored/shop/store
  undirected: false
  split: null
  feature_dtype: fp32
  partitioner: mincut
  partitions: 2
  keep_partitions: false
  cache_dir: null
task:
  name: link_prediction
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
    uniform: 3
    in_shard: false
    hard: null
    hard_per_edge: 1
  decoder: distmult
  ranking: true
  k:
  - 5
model:
  name: sage
  hidden: 12
  layers: 2
  dropout: 0.1
  heads: 1
  bases: null
  embeddings:
    user: 4
    item: 2
  import: null
  args: {}
training:
  mode: sampled
  remote_neighbors: hybrid
  init_from: null
  epochs: 4
  batch_size: 8
  num_neighbors: &id001
  - 3
  - 2
  eval_num_neighbors: *id001
  sampling: auto
  shards: 2
  lr: 0.02
  embedding_lr: 0.05
  weight_decay: 0.0
  patience: null
  precision: fp32
resources:
  trainers:
    min: 1
    max: 2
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
output: /srv/raygnn-example/stored/shop/finished
