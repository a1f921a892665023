"""Map the user's node ids to row numbers. Each node type's ids get an index, in which other tables' are looked up."""
