"""A store whose nodes are assigned by a hash, built in pieces that any node can make and that outlast a failure."""
