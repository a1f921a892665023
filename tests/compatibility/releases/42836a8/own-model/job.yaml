graph: {synthetic: {nodes: 40, degree: 4, features: 4, classes: 2, signal: 0.5}, partitions: 1}
model: released_net:Net
training: {epochs: 1, num_neighbors: [-1, -1], shards: 1}
resources: {trainers: 1}
checkpoints: {keep: 1}
