"""Layer-wise execution: runs a model over the whole graph without sampling, one layer at a time and in chunks.

It serves whole-graph training and layer-wise prediction. A *pass* is one such run, of which each trainer computes a
share. A *table* is a matrix with a row for each node, kept on the GPU, in host memory or on disk. *Level* 0 is the
nodes' features, and level `l` is the output of layer `l`.
"""
