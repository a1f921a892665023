# GCN on the whole of Cora, from NeutronStar's four files as they are. CORA_TEXT_DIR is the folder that holds them.
name: cora-text
graph:
  nodes:
    path: ${CORA_TEXT_DIR}/cora.labeltable
    header: false
    label: 1
    features:
      - path: ${CORA_TEXT_DIR}/cora.featuretable
        header: false
  edges:
    path: ${CORA_TEXT_DIR}/cora.2708.edge
    format: uint32
  split:
    table:
      path: ${CORA_TEXT_DIR}/cora.mask
      header: false
    column: 1
  partitions: 2
model: {name: gcn, hidden: 64, layers: 2, dropout: 0.5}
training: {mode: full_graph, epochs: 100, lr: 0.01, weight_decay: 5e-4}
resources: {trainers: 2}
