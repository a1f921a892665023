# Which movie a user rates next, on MovieLens (Harper and Konstan 2015), split by time.
# MOVIELENS_DIR is the folder of ml-latest-small.
name: movielens-links
graph:
  node_types:
    user: {}
    movie:
      path: ${MOVIELENS_DIR}/movies.csv
      id: movieId
      features: {column: genres, separator: "|"}
  edge_types:
    rates:
      path: ${MOVIELENS_DIR}/ratings.csv
      source: userId
      target: movieId
      source_type: user
      target_type: movie
      time: timestamp
  undirected: true
  split: {train: 0.8, val: 0.1, test: 0.1, by: time}
  partitions: 2
task:
  name: link_prediction
  history: all   # Most later users are new, and are known only by the movies that they have rated so far.
  negatives: {shared: 256}
  loss: softmax
  metric: mrr
  k: [10, 100]
  predict: [test, embeddings]
model: {name: sage, hidden: 64, layers: 1, dropout: 0, edge_age: true, embeddings: {user: 0, movie: 32}}
training: {epochs: 6, batch_size: 1024, num_neighbors: [20], sampling: recent, lr: 0.01}
resources:
  trainers: 2
