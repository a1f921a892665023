"""The real workers, which every executor runs. They forward to plain classes, and have no Ray in them."""
