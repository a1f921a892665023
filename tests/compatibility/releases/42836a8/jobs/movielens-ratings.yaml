# Ratings on MovieLens (Harper and Konstan 2015), split by time. MOVIELENS_DIR is the folder of ml-latest-small.
# The rating is also a feature, so each prediction sees the ratings that were given before it.
name: movielens-ratings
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
      label: rating
      features: rating
  undirected: true
  split: {train: 0.8, val: 0.1, test: 0.1, by: time}
  partitions: 2
task: {name: edge_regression, predict: [val, test]}
# Most later users are new, so an embedding for each would not help.
model: {name: sage, hidden: 32, layers: 1, dropout: 0, embeddings: 0}
training: {epochs: 2, batch_size: 1024, num_neighbors: [30], sampling: recent, lr: 0.01}
resources:
  trainers: 2
