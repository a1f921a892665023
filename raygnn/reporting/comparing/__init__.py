"""Several runs side by side: their list, and the comparison of their quality and speed."""
