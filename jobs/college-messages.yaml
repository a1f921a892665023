# Whom a student writes to next, on CollegeMsg (Panzarasa, Opsahl and Carley 2009), split by time.
# COLLEGE_MESSAGES_DIR is the folder of CollegeMsg.txt.
name: college-messages
graph:
  edges:
    path: ${COLLEGE_MESSAGES_DIR}/CollegeMsg.txt
    header: false
    source: 0
    target: 1
    time: 2
    reverse: true   # a student sees the messages that they sent, apart from those that they got
  split: {train: 0.7, val: 0.15, test: 0.15, by: time}
task:
  name: link_prediction
  history: all
  pair_history: 100
  negatives: {shared: 256}
  loss: softmax
  metric: mrr
  predict: [test]
model: {name: sage, hidden: 32, layers: 1, dropout: 0, embeddings: 0, edge_age: true}
training: {epochs: 4, batch_size: 512, num_neighbors: [10], sampling: recent, lr: 0.01}
