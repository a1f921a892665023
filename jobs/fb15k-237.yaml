# Which entity completes a fact, on FB15k-237 (Toutanova and Chen 2015), with TransE and no message passing.
# FB15K_237_DIR is the folder of train.txt, valid.txt and test.txt, which may be compressed.
name: fb15k-237
graph:
  edges:
    path: ${FB15K_237_DIR}/*.txt*
    header: false
    source: 0
    relation: 1
    target: 2
    file_column: file
  split: file
  undirected: false
task:
  name: link_prediction
  decoder: transe
  loss: softmax
  negatives: {shared: 512}
  rank: both
  metric: mrr
  k: [1, 3, 10]
model: {layers: 0, embeddings: 128}
training: {epochs: 8, batch_size: 8192, lr: 0.1, lr_schedule: linear}
