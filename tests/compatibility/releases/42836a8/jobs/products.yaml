# GraphSAGE on samples of ogbn-products (Hu et al. 2020). PRODUCTS_DIR is the folder that OGB's download unpacks to.
name: products
graph:
  ogb: ${PRODUCTS_DIR:-~/raygnn_data/ogbn_products}
  undirected: true
model: {name: sage, hidden: 256, layers: 3, dropout: 0.5}
training: {epochs: 20, batch_size: 1024, num_neighbors: [15, 10, 5], lr: 0.003}
