"""A table as bounded parts that tasks read, and the tools that those tasks share: SQL, shuffles and a hash index."""
