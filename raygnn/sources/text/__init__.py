"""Turn text into features: by hashing its words, or with a sentence-transformers model."""
