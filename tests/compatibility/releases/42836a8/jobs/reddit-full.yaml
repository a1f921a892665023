# GCN on the whole of Reddit (Hamilton, Ying and Leskovec 2017). PyG downloads it into `root` unless it is there.
name: reddit-full
graph:
  pyg:
    dataset: Reddit
    args:
      root: ${REDDIT_ROOT:-~/raygnn_data/reddit}
model: {name: gcn, hidden: 128, layers: 2, dropout: 0.5}
training: {mode: full_graph, epochs: 200, lr: 0.01}
