# GraphSAGE on samples of Reddit (Hamilton, Ying and Leskovec 2017). PyG downloads it into `root` unless it is there.
name: reddit
graph:
  pyg:
    dataset: Reddit
    args:
      root: ${REDDIT_ROOT:-~/raygnn_data/reddit}
model: {name: sage, hidden: 256, layers: 2, dropout: 0.5}
training: {epochs: 10, batch_size: 1024, num_neighbors: [25, 10], lr: 0.01}
