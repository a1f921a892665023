"""`graph.database`: turn a database into the node and edge tables that `sources.tables` reads.

Start at `source.DatabaseSource`. `catalog` lists the stored tables, and `workspace` copies them to where SQL can read
them. `schema` settles their keys, times and features, and `expansion` writes a table for each node and edge type.
"""
