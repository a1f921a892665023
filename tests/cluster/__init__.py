"""Tests on real Ray clusters. This file makes the folder a package, which is the scope of `two_nodes`."""
