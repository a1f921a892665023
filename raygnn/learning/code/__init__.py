"""The user's Python source: finding it, telling whether it is what runs, and importing it. Nothing here needs torch."""
