# Which places a user will visit, on Gowalla (Cho et al. 2011), with the split of NGCF and LightGCN (Wang et al. 2019).
# GOWALLA_DIR is the folder of visits.parquet, which has the columns user, item and split.
name: gowalla
graph:
  node_types: {user: {}, place: {}}
  edge_types:
    visits:
      path: ${GOWALLA_DIR}/visits.parquet
      source: user
      target: item
      source_type: user
      target_type: place
  undirected: true
  split: {column: split, val: 0.01}
task:
  name: link_prediction
  negatives: {shared: 256}
  loss: softmax
  metric: source_recall@20
  k: 20
  predict: embeddings
model: {name: lightgcn, layers: 2, embeddings: 128}
training:
  mode: full_graph
  epochs: 12
  batch_size: 32768
  lr: 0.03
  lr_schedule: cosine
  embedding_weight_decay: 1e-6
