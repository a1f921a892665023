version: 1
name: job
seed: 0
graph:
  nodes: null
  edges: null
  node_types: null
  edge_types: null
  pyg: null
  arrays: null
  ogb: null
  synthetic:
    nodes: 40
    degree: 4.0
    features: 4
    classes: 2
    communities: null
    mixing: 0.15
    signal: 0.5
    seed: 0
  store: null
  undirected: false
  split: null
  feature_dtype: fp32
  partitioner: mincut
  partitions: 1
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
  loss: released_loss:loss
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
  name: null
  hidden: null
  layers: 2
  dropout: null
  heads: null
  bases: null
  embeddings: null
  import: released_net:Net
  args: {}
training:
  mode: sampled
  remote_neighbors: hybrid
  init_from: null
  epochs: 1
  batch_size: 1024
  num_neighbors: &id001
  - -1
  - -1
  eval_num_neighbors: *id001
  sampling: auto
  shards: 1
  lr: 0.003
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
output: /srv/raygnn-own-model/project/with-loss
