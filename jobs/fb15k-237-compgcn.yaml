# Which entity completes a fact, on FB15k-237 (Toutanova and Chen 2015), with CompGCN and ComplEx.
# FB15K_237_DIR is the folder of train.txt, valid.txt and test.txt, which may be compressed.
name: fb15k-237-compgcn
graph:
  edges:
    path: ${FB15K_237_DIR}/*.txt*
    header: false
    source: 0
    relation: 1
    target: 2
    file_column: file
    reverse: true
  split: file
task:
  name: link_prediction
  decoder: complex
  loss: softmax
  negatives: {shared: 256}
  rank: both
  metric: mrr
  k: [1, 3, 10]
model: {name: compgcn, layers: 1, hidden: 128, embeddings: 128, dropout: 0.2, norm: layer, residual: true}
training:
  epochs: 10
  batch_size: 1024
  num_neighbors: [5]
  lr: 0.01
  embedding_lr: 0.02
  lr_schedule: linear
  warmup_steps: 50
