"""The user's Python source: finding it, checking that it is what runs, and importing it. No torch is needed."""
