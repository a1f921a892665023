# Movies' genres on IMDb (as extracted by Wang et al. 2019): three node types, from Neo4j's six Parquet files.
# IMDB_DIR is the folder that holds them.
name: imdb
graph:
  node_types:
    movie:
      path:
        - ${IMDB_DIR}/imdb_movies_with_genre.parquet.gzip
        - ${IMDB_DIR}/imdb_movies_without_genre.parquet.gzip
      id: nodeId
      label: genre
      features: plot_keywords
    actor:
      path: ${IMDB_DIR}/imdb_actors.parquet.gzip
      id: nodeId
      features: plot_keywords
    director:
      path: ${IMDB_DIR}/imdb_directors.parquet.gzip
      id: nodeId
      features: plot_keywords
  edge_types:
    acted_in:
      path: ${IMDB_DIR}/imdb_acted_in.parquet.gzip
      source: sourceNodeId
      target: targetNodeId
      source_type: actor
      target_type: movie
    directed:
      path: ${IMDB_DIR}/imdb_directed_in.parquet.gzip
      source: sourceNodeId
      target: targetNodeId
      source_type: director
      target_type: movie
  undirected: true
  split: {train: 0.6, val: 0.2, test: 0.2}
  partitions: 2
task: node_classification
model: {name: sage, hidden: 64, layers: 2, dropout: 0.5}
training: {epochs: 15, batch_size: 512, num_neighbors: [15, 15], lr: 0.003}
resources:
  trainers: 2
